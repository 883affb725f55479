// What to take from each record. tf1train/inputs/columns.py fills these in.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "image/raw.h"
#include "records/example.h"

namespace tf1train {

// Each with the outputs that it gives, for a batch of N.
enum class FeatureKind {
  kRecord,        // the serialized records [N]
  kFixed,         // values [N, shape...]
  kPadded,        // values [N, longest, shape...], lengths [N]
  kSparse,        // indices, values, dense shape
  kRawImage,      // floats [N, H, W, C]
  kEncodedImage,  // floats [N, H, W, C]
};

enum class Crop { kNone, kCentre, kRandomResized };

struct ImageSpec {
  RawFormat format;  // For an encoded image, the size and channels of the result.
  int pad = 0;
  Crop crop = Crop::kNone;
  double crop_fraction = 1;  // Of the sides for kCentre; the least of the area for kRandomResized.
  bool flip = false;
  std::vector<float> mean, std;
};

struct FeatureSpec {
  std::string name;
  FeatureKind kind = FeatureKind::kFixed;
  ValueType type = ValueType::kBytes;
  std::vector<int64_t> shape;
  bool feature_list = false;  // A SequenceExample's, with a step for each of its features.
  bool required = true;
  // A serialized tf.train.Feature: the default for kFixed, and the padding for kPadded.
  std::string fallback;
  int64_t classes = 0;  // If set, values lie in [0, classes).
  // For kPadded: a batch has at least `min_padding` steps more than its longest row, and a multiple of `multiple`.
  int64_t multiple = 1;
  int64_t min_padding = 0;
  ImageSpec image;
  // For kRecord: why the record is bad, or nothing. Called from many threads.
  std::function<std::string(std::string_view)> judge;

  int outputs() const { return kind == FeatureKind::kSparse ? 3 : kind == FeatureKind::kPadded ? 2 : 1; }
  // Values in one example, or in one step of a padded feature.
  size_t width() const {
    size_t width = 1;
    for (const int64_t size : shape) width *= size;
    return width;
  }
};

}  // namespace tf1train
