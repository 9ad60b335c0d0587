// A threaded server, and a function that throws one of each kind of exception.
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <exception>
#include <new>
#include <stdexcept>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#define KEPT __attribute__((noinline))

int layers = 3;
extern const float kernel_table[] = {0.25f};  // a glob for the kernel fits this too
std::atomic<int> turn{0};

KEPT void kernel(int request, float* out) {
  for (int i = 0; i < 4; i++) {
    out[i] = request + *(volatile const float*)kernel_table * i;
  }
}

KEPT void accept_request(int request) { asm volatile("" : : "r"(request)); }

void take_turn(int mine, void (*action)(int), int request) {
  while (turn != mine) {
    usleep(100);
  }
  action(request);
  turn++;
}

void compute(int request) {
  float out[4];
  kernel(request, out);
}

// Both requests are accepted before either is computed, and the later one is computed first.
void overtake() {
  std::thread slow([] {
    take_turn(0, accept_request, 1);
    take_turn(3, compute, 1);
  });
  std::thread fast([] {
    take_turn(1, accept_request, 2);
    take_turn(2, compute, 2);
  });
  slow.join();
  fast.join();
}

// The first request is dropped, and the second was never accepted.
void one_thread_each() {
  std::thread(accept_request, 1).join();
  std::thread(compute, 2).join();
  std::thread([] {
    accept_request(3);
    compute(3);
  }).join();
}

// Four threads compute until the file `stop` exists, or for some rounds.
void pool(int rounds) {
  std::vector<std::thread> threads;
  for (int number = 0; number < 4; number++) {
    threads.emplace_back([=] {
      for (int round = 0; round != rounds && access("stop", F_OK) != 0; round++) {
        float out[4] = {};
        accept_request(number);
        kernel(number, out);
        if (out[3] != number + 0.75f) {
          _exit(9);
        }
        usleep(500);
      }
    });
  }
  puts("ready");
  fflush(stdout);
  for (auto& thread : threads) {
    thread.join();
  }
}

struct Holder : std::exception {
  int code = 7;
  std::string file = "not the message";
  std::string text;
  explicit Holder(const char* text) : text(text) {}
  const char* what() const noexcept override { return text.c_str(); }
};

struct Constant : std::runtime_error {
  Constant() : std::runtime_error("hidden") {}
  const char* what() const noexcept override { return "a constant"; }
};

struct Buffer : std::exception {
  char text[40] = "in an array";
  const char* what() const noexcept override { return text; }
};

struct Tagged {
  virtual ~Tagged() = default;
  long tag = 1;
};

struct Mixed : Tagged, virtual std::out_of_range {
  Mixed() : std::out_of_range("a virtual base") {}
};

struct Opaque {};

template <class Action>
void attempt(const char* type, Action action) {
  try {
    action();
  } catch (const std::exception& error) {
    printf("result %s: %s\n", type, error.what());
  } catch (...) {
    printf("result %s\n", type);
  }
}

void rethrow() {
  try {
    throw std::logic_error("twice");
  } catch (const std::exception& error) {
    printf("result std::logic_error: %s\n", error.what());
    throw;
  }
}

void throw_all() {
  attempt("std::runtime_error", [] { throw std::runtime_error("3 × 4 is not 5"); });
  attempt("std::out_of_range", [] { (void)std::vector<int>().at(layers); });
  attempt("std::bad_alloc", [] { throw std::bad_alloc(); });
  attempt("Holder", [] { throw Holder("short"); });
  attempt("Holder", [] { throw Holder("too long to lie inside the string itself"); });
  attempt("Constant", [] { throw Constant(); });
  attempt("Buffer", [] { throw Buffer(); });
  attempt("Mixed", [] { throw Mixed(); });
  attempt("std::logic_error", rethrow);
  attempt("std::range_error", [] { std::rethrow_exception(std::make_exception_ptr(std::range_error("kept"))); });
  attempt("char const*: a literal", [] { throw "a literal"; });
  attempt("std::string: a string", [] { throw std::string("a string"); });
  attempt("int: -42", [] { throw -42; });
  attempt("double: 2.5", [] { throw 2.5; });
  attempt("Opaque", [] { throw Opaque(); });
}

int main(int argc, char** argv) {
  std::string mode = argc > 1 ? argv[1] : "count";
  if (mode == "overtake") {
    overtake();
  } else if (mode == "each") {
    one_thread_each();
  } else if (mode == "pool") {
    pool(std::stoi(argv[2]));
  } else if (mode == "throw") {
    throw_all();
  } else {
    for (int request = 1; request <= 10; request++) {
      compute(request);
    }
  }
}
