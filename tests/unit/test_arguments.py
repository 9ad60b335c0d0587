"""Following a function's arguments through its machine code."""

from dbgext.native.homes import contents_after_call


def homes(*code, **options):
    """Where the first byte of each argument is after the call to 0x100."""
    after = code.index("call 0x100") + 1
    contents = contents_after_call(lambda pc: (code[pc], 1), range(len(code)), after, **options)
    return {
        held[0]: place
        for place, held in contents.items()
        if type(held) is tuple and held[1] == 0 and held[0] != "frame"
    }


def test_sign_extension_loses_only_its_own_register():
    """As GCC compiles the dispatcher in torch's CUDA wheels."""
    found = homes("cltq", "mov %rsi,%r13", "cqto", "mov %rdx,%r12", "mov %rdi,%rbx", "call 0x100", "ret")
    assert found == {"rdi": ("rbx", 0), "rsi": ("r13", 0)}


def test_flags_and_doubles_are_followed_to_the_stack_until_they_are_overwritten():
    found = homes(
        *("mov %rsp,%rbp", "movsd %xmm0,-0x10(%rbp)", "mov %dl,-0x11(%rbp)", "mov %cx,-0x14(%rbp)"),
        *("movb $0x0,-0x14(%rbp)", "call 0x100", "ret"),
    )
    assert found == {"xmm0": ("*rbp", -16), "rdx": ("*rbp", -17)}


def test_a_copy_on_one_path_counts_only_where_that_path_is_assumed():
    code = ("cmpb $0x0,0x8(%rsi)", "je 0x3", "mov (%rsi),%rbx", "call 0x100", "ret")
    assert homes(*code) == homes(*code, assumed={("*rsi", 8): 0}) == {}
    assert homes(*code, assumed={("*rsi", 8): 1}) == {"*rsi": ("rbx", 0)}
