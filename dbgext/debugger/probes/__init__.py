"""The debugger's recorder, floating-point traps and breakpoint sequences."""
