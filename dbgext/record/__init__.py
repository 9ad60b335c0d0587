"""What a recording keeps: filters, limits, data flow and the NaN scan. It needs no debugger."""
