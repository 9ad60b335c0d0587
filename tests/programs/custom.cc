// An executor that dbgext knows nothing of. Its first argument picks what it does.
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <stdexcept>
#include <thread>

#include "expect.h"

#define APART extern "C" __attribute__((noipa))

using Values = std::vector<float>;

// Fills `out` with n copies of `value`; below 0 it throws.
APART void fill(const std::string& name, int n, float value, Values& out) {
  if (value < 0) throw std::runtime_error("negative");  // the first line of fill
  out.assign(n, value);
}

APART void add_one(float* data, int n) {
  for (int i = 0; i < n; i++) data[i] += 1;
}

APART void recurse(float* data, int n) {
  if (n > 1) recurse(data, n - 1);
  data[n - 1] = n;
}

// When optimised, each ends in a jump to the other, so all the calls share one return address.
APART void tail_twin(float* data, int n);
APART void tail(float* data, int n) {
  data[0] += 1;
  if (n > 1) tail_twin(data, n - 1);
}
APART void tail_twin(float* data, int n) { tail(data, n); }

APART void model(int step, int size) {
  Values out;
  fill("first", size, step, out);  // the first call
  fill("second", size, step + 0.5f, out);
}

int main(int argc, char** argv) {
  std::string mode = argv[1];
  float data[4] = {};
  Values out;
  if (mode == "steps") {
    for (int step = 0; step < atoi(argv[2]); step++) model(step, argc > 3 ? atoi(argv[3]) : 100);
  } else if (mode == "in-place") {
    add_one(data, 4);
    add_one(data, 4);
  } else if (mode == "recursion") {
    recurse(data, 3);
  } else if (mode == "tail") {
    tail(data, 3);
  } else if (mode == "throw") {
    for (float value : {-1, 1, -1, 2}) try {
        fill("maybe", 2, value, out);
      } catch (const std::exception&) {
      }
  } else if (mode == "threads") {
    std::vector<std::jthread> threads;
    for (int id = 0; id < 4; id++)
      threads.emplace_back([id] {
        Values own;
        for (int i = 0; i < 25; i++) fill("t" + std::to_string(id), id + 1, i, own);
      });
  } else if (mode == "fork") {
    fill("before", 1, 1, out);
    if (fork() == 0) return fill("child", 1, 2, out), 7;
    int status;
    wait(&status);
    printf("result child %d\n", WEXITSTATUS(status));
    fflush(stdout);
    fill("after", 1, 3, out);
    execl(argv[0], argv[0], "steps", "1", nullptr);
  } else if (mode == "raw-fork") {  // past the C library
    fill("before", 1, 1, out);
    if (syscall(SYS_fork) == 0) return sleep(2), 0;
    wait(nullptr);
  } else if (mode == "crash") {
    model(0, 1);
    raise(atoi(argv[2]));
  } else if (mode == "serve") {
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    signal(SIGTERM, [](int) { _exit(42); });
    puts("ready");
    fflush(stdout);
    for (int step = 0; access("stop", F_OK); step++, usleep(2000))
      if (argc == 2) model(step, 100);
  }
  printf("result %g\n", data[0] + data[2]);
}
