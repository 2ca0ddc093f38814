// glu_grad: the gradients of both inputs of gate(a) * b. A thread takes eight columns of a token.
#include "common.cuh"

struct Args {
  const Element* a;  // [tokens, size], in rows of `pitch`, as is `b`
  const Element* b;
  const Element* grad;  // [tokens, size]
  Element* grads;       // [tokens, 2 * size]: of `a`, and then of `b`
  int size, pitch;
};

extern "C" __global__ void __launch_bounds__(THREADS) glu_grad(const BY_CONST_REFERENCE Args p) {
  i64 token = blockIdx.x;
  int column = (blockIdx.y * THREADS + threadIdx.x) * 8, left = p.size - column;
  Octet a = load<8, ALIGNED>(p.a + token * p.pitch + column, left);
  Octet b = load<8, ALIGNED>(p.b + token * p.pitch + column, left);
  Octet grad = load<8, ALIGNED>(p.grad + token * p.size + column, left);
  Element* to = p.grads + token * 2 * p.size + column;
  store_values<ALIGNED>(to, left, [&](int j) { return grad[j] * b[j] * gate_slope<GLU>(a[j]); });
  store_values<ALIGNED>(to + p.size, left, [&](int j) { return grad[j] * gate<GLU>(a[j]); });
}
