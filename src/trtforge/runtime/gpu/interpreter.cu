// Runs the nodes of a graph whose shapes depend on the data, with no word from the host.
//
// One launch runs all the nodes of a level, none of which reads another's result. Each block works
// out its node's shape, and then takes its share of the turns.

CALLED double combine(double a, double b) {
  switch (node.operation) {
    case Add: return a + b;
    case Sub: return a - b;
    case Mul: return a * b;
    case Div: return a / b;
    case Mod: {
      const double rest = fmod(a, b);
      return node.options[0] || rest == 0 || (rest < 0) == (b < 0) ? rest : rest + b;
    }
    case Pow: return require(out.kind == REAL) ? pow(a, b) : 0;
    case Max: return fmax(a, b);
    case Min: return fmin(a, b);
    case Equal: return a == b;
    case Less: return a < b;
    case LessOrEqual: return a <= b;
    case Greater: return a > b;
    case GreaterOrEqual: return a >= b;
    case And: return a && b;
    case Or: return a || b;
    case Xor: return a != b;
    case Not: return !a;
    case Abs: return fabs(a);
    case Neg: return -a;
    case Floor: return floor(a);
    case Ceil: return ceil(a);
    case Round: return rint(a);
    case Sqrt: return sqrt(a);
    case Exp: return exp(a);
    case Log: return log(a);
    case Sigmoid: return 1 / (1 + exp(-a));
    case Tanh: return tanh(a);
  }
  return a;
}

// Where a position of the result lies in an input.
CALLED int position_in(int input, int at) {
  int found = 0;
  for (int axis = out.rank - 1; axis > 0; at /= (int)out.shape[axis--])
    found += at % (int)out.shape[axis] * steps[input][axis];
  return found + at * steps[input][0];
}

// The mean of a grid of samples in one bin of one box.
CALLED float align_roi(int at) {
  const Array& x = in[0];
  const int bins[2] = {(int)out.shape[3], (int)out.shape[2]}, plane = at / bins[0] / bins[1];
  const int bin[2] = {at % bins[0], at / bins[0] % bins[1]}, box = plane / (int)x.shape[1];
  const int image = in[2].cells[box].whole, sides[2] = {(int)x.shape[3], (int)x.shape[2]};
  if (!require(0 <= image && image < x.shape[0])) return 0;
  const Cell* map = x.cells + (image * x.shape[1] + plane % (int)x.shape[1]) * sides[0] * sides[1];
  const float scale = in[3].cells->real, shift = node.options[3] ? 0.5f : 0;
  float first[2], width[2], sum = 0;
  int samples[2];
  for (int axis = 0; axis < 2; axis++) {
    first[axis] = in[1].cells[4 * box + axis].real * scale - shift;
    const float length = in[1].cells[4 * box + axis + 2].real * scale - shift - first[axis];
    if (!require(fabsf(length) < 1e5f)) return 0;
    width[axis] = (node.options[3] ? length : fmaxf(length, 1)) / bins[axis];
    samples[axis] = node.options[2] > 0 ? node.options[2] : fmaxf(ceilf(width[axis]), 0);
  }
  for (int sample = 0; sample < samples[0] * samples[1]; sample++) {
    Between near[2];
    bool is_inside = true;
    for (int axis = 0; axis < 2; axis++) {
      const float own = (axis ? sample / samples[0] : sample % samples[0]) + 0.5f;
      const float position = first[axis] + bin[axis] * width[axis] + own * width[axis] / samples[axis];
      const float inside = fminf(fmaxf(position, 0), sides[axis] - 1);
      is_inside &= -1 <= position && position <= sides[axis];
      near[axis] = {(int)inside, (int)least((int)inside + 1, sides[axis] - 1), inside - (int)inside};
    }
    const Cell *top = map + near[1].low * sides[0], *bottom = map + near[1].high * sides[0];
    const float right = near[0].share, down = near[1].share, left = 1 - right, up = 1 - down;
    if (is_inside)
      sum += up * left * top[near[0].low].real + up * right * top[near[0].high].real +
             down * left * bottom[near[0].low].real + down * right * bottom[near[0].high].real;
  }
  return sum / fmaxf(samples[0] * samples[1], 1);
}

// The position of the value that a gather takes, or -1 for a wrong index.
CALLED int gathered(int at) {
  const Array &x = in[0], &indices = in[1];
  if (node.operation == GatherND) {
    const int tuple = at / inner, length = indices.shape[indices.rank - 1];
    int row = tuple / extent;
    for (int n = 0; n < length; n++) {
      const int size = x.shape[node.options[0] + n];
      const int index = index_in(indices.cells[tuple * length + n].whole, size);
      if (index < 0) return -1;
      row = row * size + index;
    }
    return row * inner + at % inner;
  }
  const int count = indices.size, is_whole = node.operation == Gather;
  const int index = index_in(indices.cells[is_whole ? at / inner % count : at].whole, extent);
  if (index < 0) return -1;
  return index * inner + (is_whole ? at / inner / count * extent * inner + at % inner : position_in(0, at));
}

CALLED void make_value(int at) {
  const Array &x = in[0], &y = in[1];
  Cell* cell = out.cells + at;
  switch (node.operation) {
    case Import:
      if (x.kind == INT64) cell->whole = clip(((Long*)x.cells)[at], -SATURATED, SATURATED);
      else if (x.kind == INT32) cell->whole = clip(x.cells[at].whole, -SATURATED, SATURATED);
      else put(at, value_at((char*)x.cells + (Long)at * (x.kind == UINT8 ? 1 : 2), x.kind));
      return;
    case Export: *cell = x.cells[at], get(x, at); return;
    case Shape: return put(at, x.shape[start + at]);
    case Range: return put(at, get(x) + at * get(in[2]));
    case Where: {
      const int chosen = x.cells[position_in(0, at)].whole ? 1 : 2;
      *cell = in[chosen].cells[position_in(chosen, at)];
      return;
    }
    case Expand: case Transpose: case Slice: case Split:
      *cell = x.cells[start + position_in(0, at)];
      return;
    case Pad: case Tile: {
      int from = 0, step = 1;
      for (int axis = out.rank - 1; axis >= 0; step *= x.shape[axis], at /= out.shape[axis--]) {
        const int own = at % out.shape[axis];
        const int index = node.operation == Pad ? own - steps[0][axis] : own % x.shape[axis];
        if (index < 0 || index >= x.shape[axis]) {
          *cell = in[2].cells ? in[2].cells[0] : Cell{};
          return;
        }
        from += index * step;
      }
      *cell = x.cells[from];
      return;
    }
    case Gather: case GatherElements: case GatherND:
      if (const int from = gathered(at); node.options[1]) cell->whole = from;
      else if (from >= 0) *cell = x.cells[from];
      return;
    // A scatter's updates claim their positions, so that the last one wins, as on the host.
    case Claim:
      if (require(in[2].size == y.size)) atomicMax(&out.cells[y.cells[at].whole].whole, at);
      return;
    case Pick: *cell = in[2].cells[at].whole < 0 ? x.cells[at] : y.cells[in[2].cells[at].whole]; return;
    case RoiAlign: cell->real = align_roi(at); return;
  }
  put(at, combine(get(x, position_in(0, at)), y.cells ? get(y, position_in(1, at)) : 0));
}

CALLED void go_along(int line) {
  const Array& x = in[0];
  const int operation = node.operation, first = line_start(line, extent);
  const int end = least((Long)first + extent * inner, x.size);
  const double sign = operation == ReduceMin || operation == ArgMin ? -1 : 1;
  double best = __uint_as_float(0xff800000), total = operation == ReduceProd;
  int place = 0;  // Of the best value, which starts at minus infinity.
  for (int at = first; at < end; at += inner) {
    const double value = get(x, at);
    if (sign * value > best) best = sign * value, place = at - first;
    total = operation == ReduceProd ? total * value : total + value;
    if (operation == CumSum) put(at, total);
  }
  if (operation == Softmax) {
    total = 0;
    for (int at = first; at < end; at += inner) total += exp(get(x, at) - best);
    for (int at = first; at < end; at += inner) put(at, exp(get(x, at) - best) / total);
  } else if (operation != CumSum) {
    put(line, operation >= ArgMax ? place / inner : operation >= ReduceSum ? total : sign * best);
  }
}

// A Concat with few inputs gives each several blocks.
__device__ void concatenate() {
  const int sharing = clip(node.blocks / node.inputs, 1, node.blocks), own = first_turn % sharing;
  for (int n = 0, before = 0; n < node.inputs; before += in[n++].shape[start] * inner) {
    if (n % (int)(node.blocks / sharing) != first_turn / sharing) continue;
    const int length = in[n].shape[start] * inner;
    for (Long at = own * THREADS + threadIdx.x; at < in[n].size; at += sharing * THREADS)
      out.cells[(int)at / length * extent * inner + before + (int)at % length] = in[n].cells[at];
  }
}

__device__ void take_turns() {
  const int operation = node.operation;
  if (operation == Concat) return concatenate();
  if (operation < Concat) {
    for (Long at = first_turn * THREADS + threadIdx.x; at < turns; at += node.blocks * THREADS)
      operation < ReduceMax ? make_value(at) : go_along(at);
    return;
  }
  for (int turn = first_turn, counted = 0, before = 0; turn < turns; turn += node.blocks) {
    while ((operation == NonZero || operation == ListKept) && counted < turn)
      before += count_of(counted++);
    if (operation == NonZero) list_non_zero(turn, before);
    if (operation == ListKept) list_kept(turn, before);
    if (operation == TopK) top_k(turn, get(in[1]));
    if (operation == Suppress) suppress(turn);
    if (operation == CountNonZero) {
      const int count = count_non_zero(turn, threadIdx.x ? 0 : THREADS);
      if (threadIdx.x == 0) out.cells[turn].whole = count;
    }
  }
}

// The block that allocates is running already, so the others can wait for it.
__device__ void allocate(Slot* slot) {
  const int where = node.operation == Export;
  const Word FAILED = 1;
  Word address = 0;
  if (atomicAdd(&slot->arrivals, (Word)1) == 0) {
    const Word size = out.size / 32 * 32 + 32, before = atomicAdd(&run->used[where], size);
    address = before + size <= run->capacity[where] ? (Word)(run->memory[where] + before) : FAILED;
    atomicAdd(&slot->address, address);
  }
  while (!address) address = atomicAdd(&slot->address, (Word)0);
  if (require(address != FAILED)) out.cells = (Cell*)address;
}

// Whether this block has any turns.
__device__ bool prepare(Slot* slot) {
  const int operation = node.operation;
  turns = operation <= Unsqueeze ? 0 : -1, start = 0;
  for (int n = 0; n < 3 * AXES; n++) steps[n / AXES][n % AXES] = 0;
  work_out_shape();
  out.size = product(out, 0, out.rank);
  if (turns < 0) turns = out.size;
  const Long busy = operation == Concat ? node.blocks * THREADS
                    : operation > Concat ? (Long)turns * THREADS : turns;
  if (!require(out.size < SATURATED) || !is_sound) return false;
  if (first_turn && first_turn * THREADS >= busy) return false;
  if (operation > Unsqueeze && !out.cells) allocate(slot);
  if (first_turn == 0) slot->array = out;
  return is_sound && turns;
}

__device__ const Array& array_of(const Run* state, Long number) {
  return number < 0 ? state->known[~number] : state->slots[number].array;
}

extern "C" __global__ void BLOCK(THREADS) run_level(Run* state, Long first_block) {
  __shared__ bool has_turns;
  const Long block = first_block + blockIdx.x, number = state->node_of_block[block];
  const Node& own = state->nodes[number];
  if (threadIdx.x < own.inputs)
    in[threadIdx.x] = array_of(state, state->inputs[own.first_input + threadIdx.x]);
  else if (threadIdx.x < 5)
    in[threadIdx.x] = {};
  if (threadIdx.x == THREADS - 1) {
    run = state, node = own, first_turn = block - own.first_block;
    is_sound = !state->has_stopped && array_of(state, own.guard).cells;
  }
  __syncthreads();
  if (threadIdx.x == 0) has_turns = is_sound && prepare(state->slots + number);
  __syncthreads();
  if (has_turns) take_turns();
}
