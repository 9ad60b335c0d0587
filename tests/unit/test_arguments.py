"""Following a function's arguments through its machine code."""

from types import SimpleNamespace

from dbgext.native.arguments import homes_after_call


def test_sign_extension_loses_only_its_own_register():
    """As GCC compiles the dispatcher in torch's CUDA wheels."""
    code = ["cltq", "mov %rsi,%r13", "cqto", "mov %rdx,%r12", "mov %rdi,%rbx", "call 0x100", "ret"]
    host = SimpleNamespace(instruction=lambda pc: (code[pc], 1))
    assert homes_after_call(host, range(len(code)), 6) == {0: "rbx", 1: "r13"}
