// A c10d backend that treats streams as ProcessGroupNCCL does, and has gloo move the values inside its kernels.
#pragma once
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "torch_tensors.h"

namespace standin {

using Tensors = std::vector<Tensor>;
using WorkPointer = c10::intrusive_ptr<c10d::Work>;

// Waiting for it holds up only the current stream.
class NcclWork : public c10d::Work {
 public:
  NcclWork(c10::Stream stream, Tensors outputs) : device_(stream.device()), outputs_(outputs) {
    end_.record(stream);
    future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{device_});
    future_->markCompleted(outputs_);
  }

  bool isCompleted() override { return end_.query(); }
  void synchronize() override { end_.block(Guard().getStream(device_)); }
  bool wait(std::chrono::milliseconds) override {
    synchronize();
    return true;
  }
  Tensors result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

 private:
  c10::Device device_;
  Tensors outputs_;
  c10::Event end_{c10::kCUDA};
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

class Nccl : public c10d::Backend {
 public:
  explicit Nccl(c10::intrusive_ptr<c10d::Backend> gloo) : Backend(gloo->getRank(), gloo->getSize()), gloo_(gloo) {}

  const std::string getBackendName() const override { return "nccl"; }

  WorkPointer allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return queued({}, tensors, options.asyncOp,
                  [gloo = gloo_, options](Tensors, Tensors out) { return gloo->allreduce(out, options); });
  }

  WorkPointer broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return queued({}, tensors, options.asyncOp,
                  [gloo = gloo_, options](Tensors, Tensors out) { return gloo->broadcast(out, options); });
  }

  WorkPointer allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                        const c10d::AllgatherOptions& options) override {
    return queued(inputs, outputs.at(0), options.asyncOp, [gloo = gloo_](Tensors in, Tensors out) {
      std::vector<Tensors> lists{out};
      return gloo->allgather(lists, in);
    });
  }

  WorkPointer _allgather_base(Tensor& output, Tensor& input, const c10d::AllgatherOptions& options) override {
    return queued({input}, {output}, options.asyncOp, [gloo = gloo_](Tensors in, Tensors out) {
      Tensor whole = out[0].view(-1);
      Tensor part = in[0].view(-1);
      return gloo->_allgather_base(whole, part);
    });
  }

  WorkPointer _reduce_scatter_base(Tensor& output, Tensor& input, const c10d::ReduceScatterOptions& options) override {
    return queued({input}, {output}, options.asyncOp, [gloo = gloo_, options](Tensors in, Tensors out) {
      Tensor part = out[0].view(-1);
      Tensor whole = in[0].view(-1);
      return gloo->_reduce_scatter_base(part, whole, options);
    });
  }

  WorkPointer barrier(const c10d::BarrierOptions& options) override {
    cuda("cuCtxSynchronize");
    return gloo_->barrier(options);
  }

 private:
  // A collective that is not asynchronous runs on the current stream, and has no work.
  WorkPointer queued(const Tensors& inputs, const Tensors& outputs, bool is_async,
                     std::function<WorkPointer(Tensors, Tensors)> start) {
    c10::Stream current = Guard().getStream(outputs.at(0).device());
    if (!own_) own_ = Guard().getNewStream(current.device(), 0);
    c10::Stream stream = is_async ? *own_ : current;
    if (is_async) follow(stream, current);
    c10::StreamGuard on(stream);
    // Every rank must run a group's collectives in one order, whatever their streams.
    bool is_captured = Guard().isStreamCapturing(stream);
    if (!is_captured) last_.block(stream);
    launch_job("nccl_kernel",
               [start, in = seen(inputs, is_async), out = seen(outputs, is_async)] { start(in, out)->wait(); });
    if (!is_captured) last_.record(stream);
    if (!is_async) return nullptr;
    return c10::make_intrusive<NcclWork>(stream, outputs);
  }

  static Tensors seen(Tensors tensors, bool is_async) {
    for (Tensor& tensor : tensors) {
      if (is_async) CachingAllocator::instance().retire(tensor.storage().data_ptr().get());
      tensor = in_kernel(tensor);
    }
    return tensors;
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::optional<c10::Stream> own_;
  c10::Event last_{c10::kCUDA};
};

// DistributedDataParallel needs a timer for its device, though only for its logs.
struct NoTimer : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

}  // namespace standin
