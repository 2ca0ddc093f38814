// attend_wide: `attend_chunks` for sm_90, with the schedule of FlashAttention-3 (arXiv 2407.08608).
//
// A block takes 128 rows at a time. Four warps copy keys and values into a ring of stages. Two groups of four take 64
// rows each, and take turns on the tensor cores: one's products run while the other works out its weights.
#include "paged.cuh"
#include <hopper.cuh>

constexpr int GROUP = QUERY_HEADS / KEY_HEADS, ROWS = 128, OCTETS = DIM / 8;
constexpr int WIDTH = least(DIM, 128), PARTS = DIM / WIDTH;  // of the values in one product
constexpr int QUERY_PANEL = 64 * 128, KEY_PANEL = KEYS * 128;
constexpr int OWN_BARRIER = 1, TURN_BARRIER = 3;  // one of each for each group
static_assert(THREADS == 384 && DIM % 64 == 0 && TILE == ROWS);

// Tiles of keys and of values go through the ring in the order in which they are needed.
struct Shared {
  char queries[2][DIM / 64 * QUERY_PANEL], ring[STAGES][DIM / 64 * KEY_PANEL];
  Signal full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) + 1008 <= SHARED_BYTES, "attend.py must allow for it");

DEVICE int place_in(int panel_bytes, int row, int octet) {
  return octet / 8 * panel_bytes + row * 128 + (octet % 8 ^ row % 8) * 16;
}

struct Item {
  int first_token, count, key_head, first_row, start, earliest, latest, oldest;
  DEVICE int first_key() const { return oldest / KEYS * KEYS; }
};

// The tiles come with the longest first, so the blocks go through them back and forth.
template <class Use>
DEVICE void each_item(const Args& p, Use use) {
#pragma unroll 1
  for (int round = 0, items = p.tiles[0] * QUERY_HEADS; round * gridDim.x < items; round++) {
    int index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (index >= items) break;
    const int* tile = p.tiles + 1 + index / QUERY_HEADS * 2;
    Item item = {tile[0], tile[1] * GROUP, index % KEY_HEADS, index % QUERY_HEADS / KEY_HEADS * ROWS};
    if (item.first_row >= item.count) continue;
    item.start = p.indices[item.first_token], item.earliest = item.start + item.first_row / GROUP;
    item.latest = item.start + (least(item.first_row + ROWS, item.count) - 1) / GROUP;
    item.oldest = most(0, item.earliest + 1 - p.window);
    use(item);
  }
}

// Keys that no row sees read as zeros, whatever an earlier user left in their page.
DEVICE void fetch(const Args& p, Shared& shared, u32& turn, const Item& item, const Element* source, int first) {
  constexpr int PASS = 128 / OCTETS;
  const int* pages = p.pages + p.first_pages[item.first_token];
  int own_row = threadIdx.x / OCTETS, octet = threadIdx.x % OCTETS, stage = turn % STAGES, page[KEYS / 16];
#pragma unroll
  for (int group = 0; group < KEYS / 16; group++)
    page[group] = pages[u32(least(first + group * 16, item.latest)) / PAGE];
  source += offset_of(p, item.key_head, 0, 0) + own_row * DIM + octet * 8;
  await_round(shared.empty[stage], (turn++ / STAGES + 1) % 2);
#pragma unroll
  for (int i = 0; i < KEYS / PASS; i++) {
    int row = i * PASS + own_row, slot = page[i * PASS / 16] * PAGE + u32(first + i * PASS) % PAGE;
    copy_async(shared.ring[stage] + place_in(KEY_PANEL, row, octet), source + i64(slot) * DIM,
               u32(first + row - item.oldest) <= u32(item.latest - item.oldest));
  }
  arrive_after_copies(shared.full[stage]);
}

// Lane (g, t) holds the rows g and g + 8 of its warp.
struct Rows {
  int index[2];  // of each row's token in its sequence
  float top[2] = {LOWEST, LOWEST}, sum[2] = {}, decay[2], scores[KEYS / 2], weighted[PARTS][WIDTH / 2] = {};
  u32 weights[KEYS / 16][4];
};

struct Ring {
  Shared& shared;
  u32 turn;
  DEVICE int take() {
    int stage = turn % STAGES;
    await_round(shared.full[stage], turn++ / STAGES % 2);
    show_to_products();
    return stage;
  }
  DEVICE void give_back(int stage) const {
    if (threadIdx.x % 32 == 0) arrive(shared.empty[stage]);
  }
};

DEVICE void start_scores(Rows& rows, const char* queries, const char* keys) {
  u64 a = describe_matrix(queries, 16), b = describe_matrix(keys, 16);
  begin_products();
#pragma unroll
  for (int k = 0; k < DIM / 16; k++)
    start_product<KEYS>(rows.scores, a + k / 4 * (QUERY_PANEL / 16) + k % 4 * 2,
                        b + k / 4 * (KEY_PANEL / 16) + k % 4 * 2, k);
  commit_products();
}

DEVICE void start_values(Rows& rows, const char* values) {
  u64 b = describe_matrix(values, KEY_PANEL);
  begin_products();
#pragma unroll
  for (int i = 0; i < KEYS / 16 * PARTS; i++)
    start_product<WIDTH>(rows.weighted[i % PARTS], rows.weights[i / PARTS],
                         b + i / PARTS * 128 + i % PARTS * (KEY_PANEL / 8));
  commit_products();
}

DEVICE void settle_values(Rows& rows) {
#pragma unroll
  for (int part = 0; part < PARTS; part++) settle(rows.weighted[part]);
#pragma unroll
  for (int n = 0; n < KEYS / 16; n++) settle(rows.weights[n]);
}

// Turns the scores into weights, in place.
DEVICE void weigh(const Args& p, Rows& rows, const Item& item, int first) {
  float factor = (CAPPED ? 1.f : p.scale) * 1.44269504f;
  settle(rows.scores);
#pragma unroll
  for (int i = 0; i < CAPPED * KEYS / 2; i++) rows.scores[i] = score_of(p, rows.scores[i]);
  if (first + KEYS > item.earliest + 1 || item.latest - first >= p.window) {
#pragma unroll
    for (int i = 0; i < KEYS / 2; i++) {
      u32 age = rows.index[i % 4 / 2] - (first + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2);  // huge for a later key
      if (age >= u32(p.window)) rows.scores[i] = 2 * LOWEST;  // so its weight is 0 even if `top` is LOWEST
    }
  }
#pragma unroll
  for (int half = 0; half < 2; half++) {
    float top = rows.top[half], sum = 0.f;
#pragma unroll
    for (int i = 0; i < KEYS / 4; i++) top = fmaxf(top, rows.scores[i / 2 * 4 + 2 * half + i % 2]);
    top = max_lanes<4>(top);
    rows.decay[half] = power_of_two((rows.top[half] - top) * factor), rows.top[half] = top, top *= -factor;
#pragma unroll
    for (int i = 0; i < KEYS / 4; i++) {
      float& score = rows.scores[i / 2 * 4 + 2 * half + i % 2];
      sum += score = power_of_two(score * factor + top);
    }
    rows.sum[half] = rows.sum[half] * rows.decay[half] + sum;
  }
}

DEVICE void round_weights(Rows& rows) {
#pragma unroll
  for (int i = 0; i < KEYS / 4; i++)
    rows.weights[i / 4][i % 4] = round_pair(rows.scores[2 * i], rows.scores[2 * i + 1]);
}

DEVICE void attend_rows(const Args& p, Ring& ring, const Item& item, int side) {
  int thread = threadIdx.x % 128, first_row = item.first_row + side * 64;
  auto query_of = [&](int row) {
    return p.qkv + i64(item.first_token + row / GROUP) * QKV + (item.key_head * GROUP + row % GROUP) * QUERY_PITCH;
  };
  char* queries = ring.shared.queries[side];
  wait_at<128>(OWN_BARRIER + side);
#pragma unroll
  for (int pass = 0, i = thread; pass < OCTETS / 2; pass++, i += 128)
    copy_async(queries + place_in(QUERY_PANEL, i / OCTETS, i % OCTETS),
               query_of(least(first_row + i / OCTETS, item.count - 1)) + i % OCTETS * 8, true);
  commit_copies();
  Rows rows;
  first_row += thread / 32 * 16 + thread % 32 / 4;
#pragma unroll
  for (int half = 0; half < 2; half++)
    rows.index[half] = item.start + least(first_row + half * 8, item.count - 1) / GROUP;
  await_copies<0>();
  show_to_products();
  wait_at<128>(OWN_BARRIER + side);

  int keys = ring.take();
  start_scores(rows, queries, ring.shared.ring[keys]);
  await_products<0>();
  ring.give_back(keys);
  weigh(p, rows, item, item.first_key());
  round_weights(rows);
#pragma unroll 1
  for (int first = item.first_key() + KEYS; first <= item.latest; first += KEYS) {
    keys = ring.take();
    wait_at<256>(TURN_BARRIER + side);
    start_scores(rows, queries, ring.shared.ring[keys]);
    int values = ring.take();
    start_values(rows, ring.shared.ring[values]);
    pass_by<256>(TURN_BARRIER + 1 - side);
    await_products<1>();
    ring.give_back(keys);
    weigh(p, rows, item, first);
    await_products<0>();
    settle_values(rows);
    ring.give_back(values);
    round_weights(rows);
#pragma unroll
    for (int i = 0; i < DIM / 2; i++) rows.weighted[i / (WIDTH / 2)][i % (WIDTH / 2)] *= rows.decay[i % 4 / 2];
    settle_values(rows);
  }
  int values = ring.take();
  start_values(rows, ring.shared.ring[values]);
  await_products<0>();
  settle_values(rows);
  ring.give_back(values);

#pragma unroll
  for (int half = 0, row = first_row; half < 2; half++, row += 8) {
    float factor = 1.f / sum_lanes<4>(rows.sum[half]);
    if (row >= item.count) continue;
    i64 head = i64(item.first_token + row / GROUP) * QUERY_HEADS + item.key_head * GROUP + row % GROUP;
#pragma unroll
    for (int i = 0; i < OCTETS; i++) {
      int column = i * 8 + thread % 4 * 2;
      auto value = [&](int j) {
        return gated(rows.weighted[i * 8 / WIDTH][i % (WIDTH / 8) * 4 + 2 * half + j] * factor,
                     query_of(row) + column + j);
      };
      *reinterpret_cast<u32*>(p.out + head * DIM + column) = round_pair(value(0), value(1));
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) attend_wide(const BY_CONST_REFERENCE Args given) {
  const Args p = at_home(given);
  Shared& shared = *reinterpret_cast<Shared*>(align_for_panels(dynamic_shared()));
  if (threadIdx.x < STAGES) set_up(shared.full[threadIdx.x], 128), set_up(shared.empty[threadIdx.x], 8);
  __syncthreads();
  await_earlier_kernels();
  int side = int(__shfl_sync(ALL_LANES, threadIdx.x / 128, 0)) - 1;  // so that the compiler knows it is a warp's
  if (side < 0) {
    keep_registers<56>();
    u32 turn = 0;
    each_item(p, [&](const Item& item) {
#pragma unroll 1
      for (int first = item.first_key(); first <= item.latest + KEYS; first += KEYS) {
        if (first <= item.latest) fetch(p, shared, turn, item, p.keys, first);
        if (first > item.first_key()) fetch(p, shared, turn, item, p.values, first - KEYS);
      }
    });
    commit_copies();
    await_copies<0>();
  } else {
    claim_registers<224>();
    Ring ring = {shared, 0};
    if (side) pass_by<256>(TURN_BARRIER);
    each_item(p, [&](const Item& item) { attend_rows(p, ring, item, side); });
    if (!side) wait_at<256>(TURN_BARRIER);
  }
}
