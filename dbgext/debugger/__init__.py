"""All that needs GDB or LLDB. Only `host` knows which of them is running."""
