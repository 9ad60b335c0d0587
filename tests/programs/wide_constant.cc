// The first instruction of `fill` is an AVX-512 one that reads memory relative to its own address.
#include <cstdio>

alignas(64) float constants[16] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16};
extern "C" void fill(float* out);
asm(".pushsection .text\n.globl fill\n.type fill, @function\nfill:\n.cfi_startproc\n"
    "vmovups constants(%rip), %zmm0\nvmovups %zmm0, (%rdi)\nvzeroupper\nret\n"
    ".cfi_endproc\n.size fill, . - fill\n.popsection");

int main() {
  float out[16];
  fill(out);
  printf("result %g\n", out[15]);
}
