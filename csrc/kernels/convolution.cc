// Plain and depthwise convolution, and their gradients, through oneDNN.
#include <map>
#include <mutex>

#include "kernels/support.h"
#include "oneapi/dnnl/dnnl_threadpool.hpp"
#include "tensorflow/core/framework/common_shape_fns.h"

namespace tf1train {
namespace {

using dnnl::memory;
using Dims = memory::dims;
using Tag = memory::format_tag;

constexpr size_t kMostCachedShapes = 64;

class SessionThreads : public dnnl::threadpool_interop::threadpool_iface {
 public:
  explicit SessionThreads(tf::OpKernelContext* context) : context_(context) {}
  int get_num_threads() const override { return ThreadCount(context_); }
  bool get_in_parallel() const override { return is_inside_; }
  uint64_t get_flags() const override { return 0; }
  void wait() override {}
  void parallel_for(int count, const std::function<void(int, int)>& work) override {
    ParallelFor(context_, count, [&](int piece) {
      const bool was_inside = std::exchange(is_inside_, true);
      work(piece, count);
      is_inside_ = was_inside;
    });
  }

 private:
  tf::OpKernelContext* const context_;
  static thread_local bool is_inside_;
};
thread_local bool SessionThreads::is_inside_ = false;

const dnnl::engine& Engine() {
  static const auto* engine = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *engine;
}

memory::desc Described(const Dims& dims, Tag tag) { return {dims, memory::data_type::f32, tag}; }

enum class Pass { kForward, kToInput, kToFilter };

// A primitive for one shape. Images stay NHWC, and the filter is reordered to or from the layout that it likes.
struct Prepared {
  tf::TensorShape output_shape;
  memory::desc input, output, filter, own_filter, scratch;
  dnnl::primitive primitive, reorder;  // No primitive where the stock kernel is to do it.
};

template <Pass kPass, bool kDepthwise>
class ConvolutionOp : public FastKernel {
 public:
  explicit ConvolutionOp(tf::OpKernelConstruction* context) : FastKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("strides", &strides_));
    OP_REQUIRES_OK(context, context->GetAttr("dilations", &dilations_));
    OP_REQUIRES_OK(context, context->GetAttr("padding", &padding_));
    if (!kDepthwise) OP_REQUIRES_OK(context, context->GetAttr("explicit_paddings", &paddings_));
    paddings_.resize(8);
    is_plain_ = strides_.size() == 4 && dilations_.size() == 4 && (!kDepthwise || strides_[1] == strides_[2]) &&
                strides_[0] * strides_[3] * dilations_[0] * dilations_[3] == 1;
  }

 private:
  bool TryCompute(tf::OpKernelContext* context) override {
    const auto shape_of = [&](int input, bool is_given_as_sizes) {
      tf::TensorShape shape = context->input(input).shape();
      if (is_given_as_sizes && !MakeShape(context->input(input), &shape).ok()) shape = {};
      return shape;
    };
    const tf::TensorShape input = shape_of(0, kPass == Pass::kToInput), filter = shape_of(1, kPass == Pass::kToFilter);
    if (!is_plain_ || input.dims() != 4 || filter.dims() != 4 || input.num_elements() == 0 ||
        filter.num_elements() == 0 || input.dim_size(3) != filter.dim_size(2)) {
      return false;
    }
    dnnl_threadpool_interop_set_max_concurrency(ThreadCount(context));
    const Prepared prepared = PreparedFor(input, filter);
    if (!prepared.primitive || (kPass != Pass::kForward && context->input(2).shape() != prepared.output_shape)) {
      return false;
    }
    const tf::Tensor result = NewTensor(kPass == Pass::kForward   ? prepared.output_shape
                                        : kPass == Pass::kToInput ? input
                                                                  : filter);
    Run(context, prepared, kPass == Pass::kToInput ? result : context->input(0),
        kPass == Pass::kToFilter ? result : context->input(1), kPass == Pass::kForward ? result : context->input(2));
    context->set_output(0, result);
    return true;
  }

  static void Run(tf::OpKernelContext* context, const Prepared& prepared, const tf::Tensor& input,
                  const tf::Tensor& filter, const tf::Tensor& output) {
    const auto room_for = [](const memory::desc& wanted) {
      return NewTensor({static_cast<tf::int64>(wanted.get_size()) + 1}, tf::DT_UINT8);
    };
    const tf::Tensor scratch = room_for(prepared.scratch);
    const tf::Tensor own = prepared.reorder ? room_for(prepared.own_filter) : filter;
    const memory stored_filter(prepared.filter, Engine(), Floats(filter)),
        own_filter(prepared.own_filter, Engine(), Floats(own));
    SessionThreads threads(context);
    dnnl::stream stream = dnnl::threadpool_interop::make_stream(Engine(), &threads);
    if (prepared.reorder && kPass != Pass::kToFilter) {
      prepared.reorder.execute(stream, {{DNNL_ARG_FROM, stored_filter}, {DNNL_ARG_TO, own_filter}});
    }
    prepared.primitive.execute(
        stream,
        {{kPass == Pass::kToInput ? DNNL_ARG_DIFF_SRC : DNNL_ARG_SRC, {prepared.input, Engine(), Floats(input)}},
         {kPass == Pass::kToFilter ? DNNL_ARG_DIFF_WEIGHTS : DNNL_ARG_WEIGHTS, own_filter},
         {kPass == Pass::kForward ? DNNL_ARG_DST : DNNL_ARG_DIFF_DST, {prepared.output, Engine(), Floats(output)}},
         {DNNL_ARG_SCRATCHPAD, {prepared.scratch, Engine(), Floats(scratch)}}});
    if (prepared.reorder && kPass == Pass::kToFilter) {
      prepared.reorder.execute(stream, {{DNNL_ARG_FROM, own_filter}, {DNNL_ARG_TO, stored_filter}});
    }
  }

  Prepared PreparedFor(const tf::TensorShape& input, const tf::TensorShape& filter) {
    Dims key;
    for (int axis = 0; axis < 4; ++axis) key.insert(key.end(), {input.dim_size(axis), filter.dim_size(axis)});
    std::lock_guard<std::mutex> lock(mutex_);
    const auto found = cache_.find(key);
    if (found != cache_.end()) return found->second;
    if (cache_.size() == kMostCachedShapes) cache_.clear();
    return cache_[key] = Prepare(input, filter);
  }

  Prepared Prepare(const tf::TensorShape& input, const tf::TensorShape& filter) const {
    const int64_t batch = input.dim_size(0), channels = filter.dim_size(2), made = filter.dim_size(3);
    Dims output{batch, kDepthwise ? channels * made : made}, strides, gaps, before, after;
    for (const int axis : {1, 2}) {
      tf::int64 size = 0, first = paddings_[2 * axis], last = paddings_[2 * axis + 1];
      const tf::Status fits =
          tf::GetWindowedOutputSizeVerboseV2(input.dim_size(axis), filter.dim_size(axis - 1), dilations_[axis],
                                             strides_[axis], padding_, &size, &first, &last);
      // The stock depthwise kernels ignore their dilations.
      if (!fits.ok() || size <= 0 || (kDepthwise && dilations_[axis] != 1)) return {};
      output.push_back(size), strides.push_back(strides_[axis]), gaps.push_back(dilations_[axis] - 1);
      before.push_back(first), after.push_back(last);
    }
    const int64_t height = filter.dim_size(0), width = filter.dim_size(1);
    const Dims weights = kDepthwise ? Dims{channels, made, 1, height, width} : Dims{made, channels, height, width};
    Prepared prepared;
    prepared.output_shape = {batch, output[2], output[3], output[1]};
    prepared.input = Described({batch, channels, input.dim_size(1), input.dim_size(2)}, Tag::nhwc);
    prepared.output = Described(output, Tag::nhwc);
    prepared.filter = Described(weights, kDepthwise ? Tag::hwigo : Tag::hwio);

    const memory::desc any_filter = Described(weights, Tag::any);
    const auto direct = dnnl::algorithm::convolution_direct;
    dnnl::primitive_attr own_scratch;  // So that several threads may run one primitive.
    own_scratch.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    try {
      const dnnl::convolution_forward::primitive_desc forward(Engine(), dnnl::prop_kind::forward_training, direct,
                                                              prepared.input, any_filter, prepared.output, strides,
                                                              gaps, before, after, own_scratch);
      dnnl::primitive_desc chosen = forward;
      if (kPass == Pass::kToInput) {
        chosen = dnnl::convolution_backward_data::primitive_desc(Engine(), direct, prepared.input, any_filter,
                                                                 prepared.output, strides, gaps, before, after, forward,
                                                                 own_scratch);
      } else if (kPass == Pass::kToFilter) {
        chosen = dnnl::convolution_backward_weights::primitive_desc(Engine(), direct, prepared.input, any_filter,
                                                                    prepared.output, strides, gaps, before, after,
                                                                    forward, own_scratch);
      }
      // Its plain loops are slower than the stock kernel, and so is a matrix product for each channel.
      const std::string kind = chosen.impl_info_str();
      const bool is_slow = kind.find("ref") == 0 || (kDepthwise && kind.find("gemm:") != std::string::npos);
      const bool stock_refuses = kPass != Pass::kForward && gaps != Dims{0, 0};
      if (is_slow && !stock_refuses) return {};
      prepared.own_filter = kPass == Pass::kToFilter ? chosen.diff_weights_desc(0) : chosen.weights_desc(0);
      prepared.scratch = chosen.scratchpad_desc();
      prepared.primitive = dnnl::primitive(chosen);
      if (prepared.own_filter != prepared.filter) {
        const memory::desc &from = kPass == Pass::kToFilter ? prepared.own_filter : prepared.filter,
                           &to = kPass == Pass::kToFilter ? prepared.filter : prepared.own_filter;
        prepared.reorder = dnnl::reorder(dnnl::reorder::primitive_desc(Engine(), from, Engine(), to));
      }
    } catch (const dnnl::error&) {
      return {};
    }
    return prepared;
  }

  std::vector<tf::int32> strides_, dilations_;
  bool is_plain_;  // Whether the stock kernel would not refuse these outright.
  tf::Padding padding_;
  std::vector<tf::int64> paddings_;
  std::mutex mutex_;
  std::map<Dims, Prepared> cache_;
};

TF1TRAIN_REGISTER("Conv2D", ConvolutionOp<Pass::kForward, false>);
TF1TRAIN_REGISTER("Conv2DBackpropInput", ConvolutionOp<Pass::kToInput, false>);
TF1TRAIN_REGISTER("Conv2DBackpropFilter", ConvolutionOp<Pass::kToFilter, false>);
TF1TRAIN_REGISTER("DepthwiseConv2dNative", ConvolutionOp<Pass::kForward, true>);
TF1TRAIN_REGISTER("DepthwiseConv2dNativeBackpropInput", ConvolutionOp<Pass::kToInput, true>);
TF1TRAIN_REGISTER("DepthwiseConv2dNativeBackpropFilter", ConvolutionOp<Pass::kToFilter, true>);

}  // namespace
}  // namespace tf1train
