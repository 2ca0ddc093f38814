// sgmm_merge: target = source + sum over places of weight * scale * left^T right, for every segment of a table.
//
// A block owns TILE_ROWS rows of one segment, 64 columns for each warp. A warp keeps its columns of `right` in
// registers and sweeps down eight rows at a time, with the next STAGES - 1 such steps on their way into shared memory.
// Results go back through there too, so that eight adjacent lanes always move 128 adjacent bytes.
#include "common.cuh"

struct Segment {
  const Element* source;  // [rows, columns]
  Element* target;        // may be `source`
  const BANK* left;       // [EXPERTS, rank, rows]
  const BANK* right;      // [EXPERTS, rank, columns]
  const int* ranks;       // [EXPERTS]: true ranks, or null
  int rank, rows, columns, first_tile;
  float scale;
};

struct Args {
  const Segment* segments;
  const int* ids;  // [WIDTH]: the route to add
  const float* weights;
  const int* old_ids;  // [WIDTH]: the route to take out, if SUBTRACT
  const float* old_weights;
  int count;
};

constexpr int TILE_COLUMNS = 2 * THREADS;
constexpr int TERMS = (1 + SUBTRACT) * WIDTH * RANK, DEPTH_STEPS = ceil_div(TERMS, 16);
constexpr int DEPTH_UNROLL = DEPTH_STEPS <= 4 ? DEPTH_STEPS : 1;  // more than that of `right` goes to local memory

struct Shared {
  Octet weights[THREADS / 32][STAGES][8][8];  // a row's octets are swizzled, for both orders of access
  u32 left[DEPTH_STEPS * 8][TILE_ROWS + 8];   // two terms in a word
  int bank_row[DEPTH_STEPS * 16];             // of each term; -1 if it is unused
  float factor[DEPTH_STEPS * 16];
  Segment segment;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "merge.py must allow for the whole of Shared");

// The threads look at a segment each: a search would be a chain of slow loads.
DEVICE Segment find_segment(const Args& p, Shared& shared) {
#pragma unroll 1
  for (int i = threadIdx.x; i < p.count; i += THREADS) {
    int first = p.segments[i].first_tile, end = i + 1 < p.count ? p.segments[i + 1].first_tile : gridDim.x;
    if (first <= blockIdx.x && blockIdx.x < end) shared.segment = p.segments[i];
  }
  __syncthreads();
  return shared.segment;
}

DEVICE void list_terms(const Args& p, const Segment& segment, Shared& shared) {
#pragma unroll 1
  for (int term = threadIdx.x; term < DEPTH_STEPS * 16; term += THREADS) {
    int place = term / RANK % WIDTH, r = term % RANK;
    bool old = term >= WIDTH * RANK;
    int expert = term < TERMS ? (old ? p.old_ids : p.ids)[place] : -1;
    bool used = expert >= 0 && expert < EXPERTS && r < segment.rank && (!segment.ranks || r < segment.ranks[expert]);
    shared.bank_row[term] = used ? expert * segment.rank + r : -1;
    shared.factor[term] = used ? (old ? -p.old_weights[place] : p.weights[place]) * segment.scale : 0.f;
  }
}

DEVICE Pack<BANK, 8> load_bank(const BANK* bank, int bank_row, int features, int first) {
  return load<8, ALIGNED>(bank + i64(bank_row) * features + first, bank_row >= 0 ? features - first : 0);
}

DEVICE void stage_left(const Segment& segment, Shared& shared, int first_row) {
  constexpr int OCTETS = TILE_ROWS / 8, ITEMS = DEPTH_STEPS * 8 * OCTETS, BATCH = least(4, ceil_div(ITEMS, THREADS));
#pragma unroll 1
  for (int start = threadIdx.x; start < ITEMS; start += BATCH * THREADS) {
    Pack<BANK, 8> terms[BATCH][2];
#pragma unroll
    for (int i = 0; i < 2 * BATCH; i++) {
      int item = least(start + i / 2 * THREADS, ITEMS - 1), bank_row = shared.bank_row[item / OCTETS * 2 + i % 2];
      terms[i / 2][i % 2] = load_bank(segment.left, bank_row, segment.rows, first_row + item % OCTETS * 8);
    }
#pragma unroll
    for (int u = 0; u < BATCH; u++) {
      int item = least(start + u * THREADS, ITEMS - 1), pair = item / OCTETS;
      Pack<float, 8> words;
#pragma unroll
      for (int k = 0; k < 8; k++)
        words.words[k] =
            round_pair(terms[u][0][k] * shared.factor[2 * pair], terms[u][1][k] * shared.factor[2 * pair + 1]);
      if (start + u * THREADS < ITEMS)
        *reinterpret_cast<Pack<float, 8>*>(&shared.left[pair][item % OCTETS * 8]) = words;
    }
  }
}

// For each of a lane's eight columns, terms 2t and 2t + 1, and the two that are eight further.
DEVICE void load_right(const Segment& segment, const Shared& shared, int column, u32 (&right)[DEPTH_STEPS][2][8]) {
#pragma unroll DEPTH_UNROLL
  for (int depth = 0; depth < DEPTH_STEPS; depth++)
#pragma unroll
    for (int half = 0; half < 2; half++) {
      int term = depth * 16 + half * 8 + threadIdx.x % 4 * 2;
      Pack<BANK, 8> even = load_bank(segment.right, shared.bank_row[term], segment.columns, column);
      Pack<BANK, 8> odd = load_bank(segment.right, shared.bank_row[term + 1], segment.columns, column);
#pragma unroll
      for (int k = 0; k < 8; k++) right[depth][half][k] = round_pair(even[k], odd[k]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) sgmm_merge(const BY_CONST_REFERENCE Args p) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  Segment segment = find_segment(p, shared);
  int tile = blockIdx.x - segment.first_tile, across = ceil_div(segment.columns, TILE_COLUMNS);
  int first_row = tile / across * TILE_ROWS, rows = least(TILE_ROWS, segment.rows - first_row);

  // A lane moves one octet of rows `lane / 8` and four further. It computes octet g of rows 2t and 2t + 1.
  int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4,
      first_column = tile % across * TILE_COLUMNS + threadIdx.x / 32 * 64;
  int columns_left = segment.columns - first_column - lane % 8 * 8;
  i64 origin = i64(first_row + lane / 8) * segment.columns + first_column + lane % 8 * 8;
  auto offset = [&](int step, int i) { return origin + (step * 8 + i * 4) * segment.columns; };
  auto count = [&](int step, int i) { return step * 8 + i * 4 + lane / 8 < rows ? columns_left : 0; };
  auto staged = [&](u32 step, int row, int octet) -> Octet& {
    return shared.weights[threadIdx.x / 32][step % STAGES][row][octet ^ (row & 6)];
  };
  auto fetch = [&](int step) {
#pragma unroll
    for (int i = 0; i < 2; i++)
      stage_chunk<ALIGNED>(reinterpret_cast<Element*>(&staged(step, i * 4 + lane / 8, lane % 8)),
                           segment.source + offset(step, i), count(step, i));
    commit_copies();
  };
#pragma unroll
  for (int step = 0; step < STAGES - 1; step++) fetch(step);

  list_terms(p, segment, shared);
  __syncthreads();
  stage_left(segment, shared, first_row);
  u32 right[DEPTH_STEPS][2][8];
  load_right(segment, shared, first_column + g * 8, right);
  __syncthreads();

#pragma unroll 1
  for (int step = 0; step * 8 < rows; step++) {
    fetch(step + STAGES - 1);
    await_copies<STAGES - 1>();
    __syncwarp();
    Octet values[2] = {staged(step, 2 * t, g), staged(step, 2 * t + 1, g)};
    float sums[4][4];
#pragma unroll
    for (int i = 0; i < 16; i++) sums[i / 4][i % 4] = values[i % 2][i / 2];
#pragma unroll DEPTH_UNROLL
    for (int depth = 0; depth < DEPTH_STEPS; depth++) {
      u32 near = shared.left[depth * 8 + t][step * 8 + g], far = shared.left[depth * 8 + 4 + t][step * 8 + g];
#pragma unroll
      for (int k = 0; k < 8; k += 2)
        mma(sums[k / 2], right[depth][0][k], right[depth][0][k + 1], right[depth][1][k], right[depth][1][k + 1], near,
            far);
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
#pragma unroll
      for (int k = 0; k < 4; k++) values[i].words[k] = round_pair(sums[k][i], sums[k][2 + i]);
      staged(step, 2 * t + i, g) = values[i];
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2; i++)
      store<ALIGNED>(segment.target + offset(step, i), staged(step, i * 4 + lane / 8, lane % 8), count(step, i));
  }
  await_copies<0>();
}
