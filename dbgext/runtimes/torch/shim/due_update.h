// Tells at which operators the writer must look for the start of an update, so that the others need not wait.
#pragma once

#include <cstdint>

namespace dbgext {

class DueUpdate {
  bool is_due_ = true;
  bool has_gradients_ = false;
  uint64_t begun_by_ = 0;
  uint64_t backward_operators_ = 0;

 public:
  void step_began() { is_due_ = true; }

  void backward_ran() {
    is_due_ = has_gradients_ = true;
    backward_operators_++;
  }

  uint64_t backward_operators() const { return backward_operators_; }

  // `stepper` stands for the objects whose `step` methods are on the stack.
  bool may_begin_in_optimiser(uint64_t stepper) const { return is_due_ || stepper != begun_by_; }

  bool may_begin_by_hand() const { return has_gradients_; }

  void began(uint64_t stepper) {
    is_due_ = has_gradients_ = false;
    begun_by_ = stepper;
  }
};

}  // namespace dbgext
