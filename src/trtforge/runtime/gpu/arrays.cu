// What the interpreter's operators share: arrays whose shapes are known only on the GPU.
//
// An operator gives what ONNX Runtime does, bit for bit. Wherever that is in doubt, as for NaN, an
// index out of range or an integer past 32 bits, `require` leaves the whole run to ONNX Runtime.

const int AXES = 6, MOST_INPUTS = 128, THREADS = 256;
const int SATURATED = 0x7fffffff;  // It stands for any integer of this size or more.

// Inlining every function would make the compiler take ten times as long.
#define CALLED __device__ __noinline__

enum Kind { REAL, WHOLE, TRUTH };

enum Operator {
  // These give a view of an input.
  When, Choose, Reshape, Flatten, Squeeze, Unsqueeze,
  // A thread makes one value from those at the same position.
  Cast, Add, Sub, Mul, Div, Mod, Pow, Max, Min, Equal, Less, LessOrEqual, Greater, GreaterOrEqual,
  And, Or, Xor, Not, Abs, Neg, Floor, Ceil, Round, Sqrt, Exp, Log, Sigmoid, Tanh, Where,
  // A thread makes one value.
  Import, Export, Shape, Range, Expand, Transpose, Slice, Split, Pad, Tile, Gather, GatherElements,
  GatherND, Claim, Pick, RoiAlign,
  // A thread goes along an axis.
  ReduceMax, ReduceMin, ReduceSum, ReduceProd, ArgMax, ArgMin, CumSum, Softmax,
  // A block takes one input, segment or row at a time.
  Concat, CountNonZero, NonZero, TopK, Suppress, ListKept,
};

union Cell {
  float real;
  int whole;
};

// In C order. One that was not made, or an input that was left out, has no cells.
struct Array {
  Cell* cells;
  Long kind;  // For an engine's tensor, a `Type`.
  Long size;
  Long rank;
  Long shape[6];
};

// A node's only result. The first of its blocks to come allocates for them all.
struct Slot {
  Array array;
  Word arrivals;
  Word address;
};

// A node refers to a slot by its number, and to known array n by ~n.
struct Node {
  Long operation;
  Long first_input;
  Long inputs;
  Long guard;  // The node runs only if this was made.
  Long options[4];
  Long first_block;
  Long blocks;
};

// Each pair is for the GPU's memory, then for the host's, which takes the outputs.
struct Run {
  const Node* nodes;
  const Long* inputs;
  const Long* node_of_block;
  const Array* known;
  Slot* slots;
  Cell* memory[2];
  Word capacity[2];  // In cells.
  Word used[2];
  Word has_stopped;
};

// What a block knows of its node.
__shared__ Run* run;
__shared__ Node node;
__shared__ Array in[MOST_INPUTS], out;
__shared__ int first_turn, turns;   // A turn is the work of one thread, or of one block.
__shared__ int extent, inner;       // The size of the node's axis, and the step along it.
__shared__ int start, steps[3][AXES];  // Where each position of the result lies in the inputs.
__shared__ bool is_sound;

__device__ bool require(bool holds) {
  if (!holds) run->has_stopped = 1, is_sound = false;
  return holds;
}

__device__ double get(const Array& array, int at = 0) {
  const Cell cell = array.cells[at];
  if (array.kind == REAL) return require(cell.real == cell.real) ? cell.real : 0;
  return require(cell.whole != SATURATED && cell.whole != -SATURATED) ? cell.whole : 0;
}

// Rounding a double gives what arithmetic on floats would.
__device__ void put(int at, double value) {
  if (out.kind == REAL) out.cells[at].real = value;
  else if (out.kind == TRUTH) out.cells[at].whole = value != 0;
  else if (require(fabs(value) < SATURATED)) out.cells[at].whole = value;
}

// A negative index counts from the end. The result is -1 if it is out of range.
__device__ int index_in(Long index, Long size) {
  return require(-size <= index && index < size) ? index + (index < 0) * size : -1;
}

CALLED Long product(const Array& array, int from, int to) {
  Long found = 1;
  for (int axis = from; axis < to; axis++) found = least(found * array.shape[axis], SATURATED);
  return found;
}

// Where a thread's line along the node's axis starts, in an array with so many values on it.
__device__ int line_start(int line, int length) {
  return line / inner * length * inner + line % inner;
}
