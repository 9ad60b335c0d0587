// A two-layer transformer in plain C, which decodes a few tokens with a key-value cache.
//
//   cc -O2 -g engine.c -o engine -lm                   the right one
//   cc -O2 -g -DWRONG_ROPE engine.c -o engine -lm      pairs the wrong elements in its rotary embedding
//
// It reads weights.bin, which reference.py writes.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// A kernel that is kept apart also keeps all its parameters in the debug info.
#ifndef KERNEL
#define KERNEL __attribute__((noinline))
#endif

enum { HEAD = 8, LAYERS = 2, TOKENS = 4 };

struct Layer {
  float *attention_gain, *query, *key, *value, *mix, *mlp_gain, *gate, *up, *down;
  float *keys, *values;  // the cache
};

struct Model {
  int vocabulary, dim, hidden;
  float *embedding, *final_gain;
  struct Layer layers[LAYERS];
  float *x, *normed, *query, *attended, *update, *gate, *up, *logits;
} model;

KERNEL void rmsnorm(float *out, const float *x, const float *gain, int n, float eps) {
  float squares = 0;
  for (int i = 0; i < n; i++) squares += x[i] * x[i];
  float scale = 1 / sqrtf(squares / n + eps);
  for (int i = 0; i < n; i++) out[i] = x[i] * scale * gain[i];
}

KERNEL void matmul(float *out, const float *x, const float *w, int rows, int columns) {
  for (int row = 0; row < rows; row++) {
    float sum = 0;
    for (int column = 0; column < columns; column++) sum += w[row * columns + column] * x[column];
    out[row] = sum;
  }
}

KERNEL void rope(float *x, int n, int position) {
  for (int head = 0; head < n; head += HEAD)
    for (int i = 0; i < HEAD / 2; i++) {
#ifdef WRONG_ROPE
      int first = head + 2 * i, second = first + 1;
#else
      int first = head + i, second = first + HEAD / 2;
#endif
      float angle = position * powf(10000, -2.0f * i / HEAD), a = x[first], b = x[second];
      x[first] = a * cosf(angle) - b * sinf(angle);
      x[second] = a * sinf(angle) + b * cosf(angle);
    }
}

KERNEL void attention(float *out, const float *query, const float *keys, const float *values, int length,
                      int n) {
  for (int head = 0; head < n; head += HEAD) {
    float scores[TOKENS], largest = -INFINITY, total = 0;
    for (int t = 0; t < length; t++) {
      float dot = 0;
      for (int i = head; i < head + HEAD; i++) dot += query[i] * keys[t * n + i];
      scores[t] = dot / sqrtf(HEAD);
      largest = fmaxf(largest, scores[t]);
    }
    for (int t = 0; t < length; t++) total += scores[t] = expf(scores[t] - largest);
    for (int i = head; i < head + HEAD; i++) {
      float sum = 0;
      for (int t = 0; t < length; t++) sum += scores[t] * values[t * n + i];
      out[i] = sum / total;
    }
  }
}

static inline void swiglu(float *x, const float *other, int n) {
  for (int i = 0; i < n; i++) x[i] = x[i] / (1 + expf(-x[i])) * other[i];
}

static inline void add(float *x, const float *other, int n) {
  for (int i = 0; i < n; i++) x[i] += other[i];
}

void forward(struct Model *m, int token, int position) {
  int dim = m->dim, hidden = m->hidden;
  memcpy(m->x, m->embedding + token * dim, dim * sizeof(float));
  for (struct Layer *layer = m->layers; layer < m->layers + LAYERS; layer++) {
    float *key = layer->keys + position * dim, *value = layer->values + position * dim;
    rmsnorm(m->normed, m->x, layer->attention_gain, dim, 1e-5f);
    matmul(m->query, m->normed, layer->query, dim, dim);
    matmul(key, m->normed, layer->key, dim, dim);
    matmul(value, m->normed, layer->value, dim, dim);
    rope(m->query, dim, position);
    rope(key, dim, position);
    attention(m->attended, m->query, layer->keys, layer->values, position + 1, dim);
    matmul(m->update, m->attended, layer->mix, dim, dim);
    add(m->x, m->update, dim);
    rmsnorm(m->normed, m->x, layer->mlp_gain, dim, 1e-5f);
    matmul(m->gate, m->normed, layer->gate, hidden, dim);
    matmul(m->up, m->normed, layer->up, hidden, dim);
    swiglu(m->gate, m->up, hidden);
    matmul(m->update, m->gate, layer->down, dim, hidden);
    add(m->x, m->update, dim);
  }
  rmsnorm(m->normed, m->x, m->final_gain, dim, 1e-5f);
  matmul(m->logits, m->normed, m->embedding, m->vocabulary, dim);
}

static float *zeros(int count) { return calloc(count, sizeof(float)); }

static void *take(FILE *file, int count) {
  float *words = zeros(count);
  if (file && fread(words, 4, count, file) == (size_t)count) return words;
  fputs("cannot read weights.bin; run reference.py first\n", stderr);
  exit(1);
}

static struct Model load(FILE *file) {
  int *sizes = take(file, 3), dim = sizes[1], hidden = sizes[2];
  struct Model m = {.vocabulary = sizes[0], .dim = dim, .hidden = hidden};
  m.embedding = take(file, m.vocabulary * dim);
  for (struct Layer *layer = m.layers; layer < m.layers + LAYERS; layer++) {
    layer->attention_gain = take(file, dim);
    layer->query = take(file, dim * dim), layer->key = take(file, dim * dim);
    layer->value = take(file, dim * dim), layer->mix = take(file, dim * dim);
    layer->mlp_gain = take(file, dim);
    layer->gate = take(file, hidden * dim), layer->up = take(file, hidden * dim);
    layer->down = take(file, dim * hidden);
    layer->keys = zeros(TOKENS * dim), layer->values = zeros(TOKENS * dim);
  }
  m.final_gain = take(file, dim);
  m.x = zeros(dim), m.normed = zeros(dim), m.query = zeros(dim), m.attended = zeros(dim);
  m.update = zeros(dim), m.gate = zeros(hidden), m.up = zeros(hidden), m.logits = zeros(m.vocabulary);
  return m;
}

int main(void) {
  const int prompt[TOKENS] = {7, 30, 2, 19};
  model = load(fopen("weights.bin", "rb"));
  for (int position = 0; position < TOKENS; position++) {
    forward(&model, prompt[position], position);
    printf("first logit: %f\n", model.logits[0]);
  }
}
