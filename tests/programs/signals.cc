// Counts its signals while it runs an operator. Its first argument picks what else it does.
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#define APART extern "C" __attribute__((noipa))

volatile sig_atomic_t counts[NSIG];
volatile float zero = 0, kept;
volatile long double not_a_number = NAN;

APART void fill(float* out, float value) { *out = value; }
APART int is_less(long double a, long double b) { return a < b; }
APART long truncated(long double a) { return a; }
APART float when_blocked() { return zero / zero; }
APART float when_unblocked() { return zero / zero; }

void count(int number) { counts[number] = counts[number] + 1; }

void mask(int how, int number) {
  sigset_t set;
  number ? sigemptyset(&set), sigaddset(&set, number) : sigfillset(&set);
  pthread_sigmask(how, &set, nullptr);
}

void* work(void* pause) {
  float value;
  for (int step = 0; access("stop", F_OK); step++, usleep((long)pause)) fill(&value, step);
  return nullptr;
}

void in_a_thread(void* (*function)(void*)) {
  pthread_t thread;
  pthread_create(&thread, nullptr, function, nullptr);
  pthread_join(thread, nullptr);
}

int main(int, char** argv) {
  auto is = [&](const char* mode) { return !strcmp(argv[1], mode); };
  prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
  for (int number : (int[]){SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGALRM, SIGURG, SIGTRAP, SIGFPE, SIGRTMIN})
    signal(number, count);
  if (is("deaf")) mask(SIG_BLOCK, 0);
  puts("ready");
  fflush(stdout);
  float value;
  pthread_t worker;
  if (is("serve")) {
    pthread_create(&worker, nullptr, work, (void*)3000);
    work((void*)2000);
    pthread_join(worker, nullptr);
    kept = zero / zero;  // fatal if a trap was left armed
  } else if (is("deaf")) {
    while (access("stop", F_OK)) usleep(2000);
    mask(SIG_UNBLOCK, 0);
  } else if (is("sigtrap")) {
    fill(&value, 1);
    kill(getpid(), SIGTRAP);
    fill(&value, 2);
    raise(SIGTRAP);
    fill(&value, 3);
    asm volatile("nop; int3; nop");
    fill(&value, 4);
  } else if (is("x87")) {
    printf("result %d %ld\n", is_less(not_a_number, 1), truncated(not_a_number));
  } else if (is("blocked")) {
    in_a_thread([](void*) -> void* {
      mask(SIG_BLOCK, SIGFPE);
      kept = when_blocked();
      in_a_thread([](void*) -> void* { return kept = when_blocked(), nullptr; });
      mask(SIG_UNBLOCK, SIGFPE);
      return kept = when_unblocked(), nullptr;
    });
    raise(SIGFPE);
    signal(SIGFPE, SIG_IGN);
    kept = when_blocked();
    raise(SIGFPE);
  }
  for (int number = 1; number < NSIG; number++)
    if (counts[number]) printf("result signal %d came %d times\n", number, counts[number]);
  puts("result done");
}
