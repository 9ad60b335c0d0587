// A decoder that takes one token at a time, and has the model of decoder.py. Each argument names a bug, and
// gets one run over the text.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <string>
#include <vector>

constexpr int kWidth = 32;
constexpr int kHeads = 4;
constexpr int kHead = kWidth / kHeads;
constexpr int kShared = 2 * kHead;
constexpr int kHidden = 48;
constexpr int kLayers = 2;
constexpr int kWords = 50;
constexpr int kPadded = 56;
constexpr int kLength = 3;
constexpr int kText[kLength] = {7, 7, 21};

struct Layer {
  float first_gain[kWidth];
  float query[kWidth * kWidth];
  float key[kShared * kWidth];
  float value[kShared * kWidth];
  float mix[kWidth * kWidth];
  float second_gain[kWidth];
  float up[kHidden * kWidth];
  float up_bias[kHidden];
  float down[kWidth * kHidden];
};

struct {
  float table[kWords * kWidth];
  Layer layers[kLayers];
  float gain[kWidth];
  float head[kPadded * kWidth];
} model;

std::string bug;
float keys[kLayers][kLength][kShared];
float values[kLayers][kLength][kShared];
float logits[kPadded];

__attribute__((noinline)) void product(float* out, const float* x, const float* w, int rows, int columns) {
  int used = bug == "tail" ? columns / 32 * 32 : columns;
  for (int row = 0; row < rows; row++) {
    out[row] = 0;
    for (int at = 0; at < used; at++) {
      out[row] += w[row * columns + at] * x[at];
    }
  }
}

__attribute__((noinline)) void norm(float* out, const float* x, const float* gain, int n) {
  float squares = 0;
  for (int at = 0; at < n; at++) {
    squares += x[at] * x[at];
  }
  float factor = 1 / std::sqrt(squares / n + (bug == "eps" ? 1e-6f : 1e-5f));
  for (int at = 0; at < n; at++) {
    out[at] = x[at] * factor * gain[at];
  }
}

void rotate(float* x, int n, int position) {
  for (float* head = x; head < x + n; head += kHead) {
    for (int at = 0; at < kHead / 2; at++) {
      float angle = position * std::pow(bug == "rope" ? 90.0f : 100.0f, -2.0f * at / kHead);
      float low = head[at];
      float high = head[at + kHead / 2];
      head[at] = low * std::cos(angle) - high * std::sin(angle);
      head[at + kHead / 2] = high * std::cos(angle) + low * std::sin(angle);
    }
  }
}

void attend(float* out, const float* query, int layer, int position) {
  std::fill_n(out, kWidth, 0.0f);
  for (int head = 0; head < kHeads; head++) {
    int shared = (bug == "heads" ? head % 2 : head / 2) * kHead;
    float weights[kLength] = {};
    float sum = 0;
    for (int token = 0; token <= position; token++) {
      for (int at = 0; at < kHead; at++) {
        weights[token] += query[head * kHead + at] * keys[layer][token][shared + at];
      }
      weights[token] = std::exp(weights[token] / std::sqrt(float{kHead}));
      sum += weights[token];
    }
    for (int token = 0; token <= position; token++) {
      for (int at = 0; at < kHead; at++) {
        out[head * kHead + at] += weights[token] / sum * values[layer][token][shared + at];
      }
    }
  }
}

void add(float* x, const float* other) {
  for (int at = 0; at < kWidth; at++) {
    x[at] += other[at];
  }
}

__attribute__((noinline)) void forward(int token, int position) {
  std::vector<float> x(model.table + token * kWidth, model.table + (token + 1) * kWidth);
  float normed[kWidth];
  float query[kWidth];
  float update[kWidth];
  float hidden[kHidden];
  for (int layer = 0; layer < kLayers; layer++) {
    const Layer& own = model.layers[layer];
    norm(normed, x.data(), own.first_gain, kWidth);  // the first norm
    product(query, normed, own.query, kWidth, kWidth);
    product(keys[layer][position], normed, own.key, kShared, kWidth);
    product(values[layer][position], normed, own.value, kShared, kWidth);  // the values
    rotate(query, kWidth, position);
    rotate(keys[layer][position], kShared, position);
    attend(normed, query, layer, position);
    product(update, normed, model.layers[bug == "layer" ? 0 : layer].mix, kWidth, kWidth);  // the mix
    if (bug != "residual") {
      add(x.data(), update);
    }
    norm(normed, x.data(), own.second_gain, kWidth);  // the second norm
    product(hidden, normed, own.up, kHidden, kWidth);
    for (int at = 0; at < kHidden; at++) {
      float sum = hidden[at] + (bug == "bias" ? 0 : own.up_bias[at]);
      hidden[at] = sum / (1 + std::exp(-sum));
    }
    product(update, hidden, own.down, kWidth, kHidden);  // the way down
    add(x.data(), update);
  }
  norm(normed, x.data(), model.gain, kWidth);
  product(logits, normed, model.head, kPadded, kWidth);  // the logits
  if (bug == "afterwards") {
    logits[9] = 0;
  }
}

int main(int count, char** words) {
  FILE* file = std::fopen("weights.bin", "rb");
  if (!file || !std::fread(&model, 1, sizeof model, file)) {
    return 1;
  }
  for (int word = 1; word < count; word++) {
    bug = words[word];
    for (int position = 0; position < kLength; position++) {
      forward(kText[position], position);
      // A sampler works in place, which is no fault.
      for (float& each : logits) {
        each = std::exp(each);
      }
    }
  }
}
