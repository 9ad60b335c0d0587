"""Turning operator calls into a run: filters, limits, data flow and the NaN scan. It knows no debugger."""
