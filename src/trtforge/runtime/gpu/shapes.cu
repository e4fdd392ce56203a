// The shape of each operator's result, and how to find its values. One thread of a block does this.

CALLED void add_axis(Long size) {
  if (require(out.rank < AXES && size >= 0)) out.shape[out.rank++] = size;
}

CALLED void add_axes(const Array& array, int from, int to) {
  for (int axis = from; axis < to; axis++) add_axis(array.shape[axis]);
}

CALLED int take_axis(const Array& array, Long given) {
  const int axis = index_in(given, array.rank);
  if (axis < 0) return 0;
  extent = array.shape[axis], inner = product(array, axis + 1, array.rank);
  return axis;
}

// Widen the result to a shape, by the rules of broadcasting.
CALLED void broadcast(const Long* shape, int rank) {
  for (; out.rank < rank; out.rank++) {
    for (int axis = out.rank; axis; axis--) out.shape[axis] = out.shape[axis - 1];
    out.shape[0] = 1;
  }
  for (int axis = 0; axis < rank; axis++) {
    Long& size = out.shape[out.rank - rank + axis];
    if (size == 1) size = shape[axis];
    require(size >= 0 && (shape[axis] == size || shape[axis] == 1));
  }
}

CALLED void set_steps(int input) {
  const Array& array = in[input];
  for (int axis = 0, to = out.rank - array.rank; axis < array.rank; axis++, to++)
    steps[input][to] = array.shape[axis] == 1 ? 0 : product(array, axis + 1, array.rank);
}

CALLED bool lists_axis(const Array& axes, int axis, int rank) {
  for (int n = 0; n < axes.size; n++)
    if (index_in(axes.cells[n].whole, rank) == axis) return true;
  return false;
}

CALLED void slice(int axis, Long from, Long to, Long step) {
  const Long size = in[0].shape[axis], backwards = step < 0;
  if (!require(step != 0 && !(backwards && to == SATURATED))) return;
  from = clip(from + (from < 0) * size, 0, size - backwards);
  to = clip(to + (to < 0) * size, -backwards, size - backwards);
  out.shape[axis] = fmax(0.0, ceil((double)(to - from) / step));
  start += from * steps[0][axis], steps[0][axis] *= out.shape[axis] > 1 ? step : 0;
}

// For NonZero and ListKept: the count of one segment or row, which the node before has made.
CALLED int count_of(int turn) {
  return (node.operation == NonZero ? in[1].cells[turn] : in[0].cells[turn * in[0].shape[2]]).whole;
}

// Sets `out`, and `turns` unless there is one for each value. A view gets its cells here.
CALLED void work_out_shape() {
  const Array &x = in[0], &y = in[1];
  const Long* options = node.options;
  const int operation = node.operation, rank = x.rank;
  out = {operation <= Unsqueeze ? x.cells : nullptr, x.kind, 0, 0, {}};
  switch (operation) {
    case When:
      if (!require(x.size == 1) || (get(x) != 0) != options[0]) out.cells = nullptr;
      return;
    case Choose:
      out = in[get(x) ? 1 : 2];
      return;
    case Reshape: {
      int open = -1;
      for (int axis = 0; axis < y.size && require(axis < AXES); axis++) {
        const Long size = get(y, axis);
        if (size == -1 && open < 0) open = axis, add_axis(1);
        else add_axis(size || options[0] ? size : axis < rank ? x.shape[axis] : -1);
      }
      const Long others = product(out, 0, out.rank);
      if (open >= 0 && require(others)) out.shape[open] = x.size / others;
      require(product(out, 0, out.rank) == x.size);
      return;
    }
    case Flatten: {
      const int axis = options[0] == rank ? rank : take_axis(x, options[0]);
      return add_axis(product(x, 0, axis)), add_axis(product(x, axis, rank));
    }
    case Squeeze:
      require(y.size || !y.cells);
      for (int axis = 0; axis < rank; axis++)
        if (y.cells ? lists_axis(y, axis, rank) : x.shape[axis] == 1) require(x.shape[axis] == 1);
        else add_axis(x.shape[axis]);
      return;
    case Unsqueeze:
      for (int axis = 0, from = 0; axis < rank + y.size; axis++)
        add_axis(lists_axis(y, axis, rank + y.size) ? 1 : from < rank ? x.shape[from++] : -1);
      return;
    case Import:
      out.kind = options[0], out.cells = x.kind == FLOAT32 ? x.cells : nullptr;
      if (out.cells) turns = 0;
      return add_axes(x, 0, rank);
    case Claim:
      out = x, turns = y.size;
      return;
    case Export: case Pick:
      return add_axes(x, 0, rank);
    case Shape: {
      out.kind = WHOLE, start = clip(options[0] + (options[0] < 0) * rank, 0, rank);
      return add_axis(clip(options[1] + (options[1] < 0) * rank, start, rank) - start);
    }
    case Range:
      if (require(get(in[2]) != 0))
        add_axis(clip(ceil((get(y) - get(x)) / get(in[2])), 0, SATURATED));
      require(x.kind == WHOLE || (get(x) == rint(get(x)) && get(in[2]) == rint(get(in[2]))));
      return;
    case Expand:
      for (int axis = 0; axis < y.size; axis++) add_axis(get(y, axis));
      return broadcast(x.shape, rank), set_steps(0);
    case Transpose:
      for (int axis = 0; axis < rank; axis++) {
        const int from = take_axis(x, y.cells ? get(y, axis) : rank - 1 - axis);
        add_axis(x.shape[from]), steps[0][axis] = inner;
      }
      return;
    case Slice:
      add_axes(x, 0, rank), set_steps(0);
      for (int n = 0; n < y.size && require(in[2].size == y.size); n++)
        slice(take_axis(x, in[3].cells ? get(in[3], n) : n), y.cells[n].whole,
              in[2].cells[n].whole, in[4].cells ? get(in[4], n) : 1);
      return;
    case Split: {  // The options are the axis, this piece's number, and the number of pieces.
      const int axis = take_axis(x, options[0]), even = (extent + options[2] - 1) / options[2];
      add_axes(x, 0, rank), set_steps(0);
      Long from = 0;
      for (int n = 0; n < options[2]; n++) {
        const Long size = y.cells ? get(y, n) : least(even, extent - from);
        if (require(size >= (y.cells ? 0 : 1)) && n == options[1]) slice(axis, from, from + size, 1);
        from += size;
      }
      require(from == extent);
      return;
    }
    case Pad: case Tile:
      if (!require(y.size == rank * (operation == Pad ? 2 : 1))) return;
      for (int axis = 0; axis < rank; axis++) {
        const Long size = x.shape[axis], given = steps[0][axis] = get(y, axis);
        add_axis(operation == Pad ? given + size + get(y, rank + axis) : given * size);
      }
      return;
    case Gather: {
      const int axis = take_axis(x, options[0]);
      return add_axes(x, 0, axis), add_axes(y, 0, y.rank), add_axes(x, axis + 1, rank);
    }
    case GatherElements: {  // With its second option, this and GatherND give positions for values.
      const int along = take_axis(x, options[0]);
      if (!require(y.rank == rank)) return;
      add_axes(y, 0, rank), set_steps(0), steps[0][along] = 0;
      for (int axis = 0; axis < rank; axis++) require(axis == along || y.shape[axis] <= x.shape[axis]);
      if (options[1]) out.kind = WHOLE;
      return;
    }
    case GatherND: {
      if (!require(y.rank > options[0] && options[0] + y.shape[y.rank - 1] <= rank)) return;
      const int end = options[0] + y.shape[y.rank - 1];
      for (int axis = 0; axis < options[0]; axis++) require(x.shape[axis] == y.shape[axis]);
      add_axes(y, 0, y.rank - 1), add_axes(x, end, rank);
      inner = product(x, end, rank), extent = product(y, options[0], y.rank - 1);
      if (options[1]) out.kind = WHOLE;
      return;
    }
    case RoiAlign:
      require(rank == 4 && x.size && y.size == 4 * in[2].size);
      return add_axis(in[2].size), add_axis(x.shape[1]), add_axis(options[0]), add_axis(options[1]);
    case ReduceMax: case ReduceMin: case ReduceSum: case ReduceProd: case ArgMax: case ArgMin: {
      // The options are the axis, whether it stays, and a number of results for all axes at once.
      if (operation >= ArgMax) out.kind = WHOLE;
      if (options[2]) {
        inner = clip(x.size, 1, options[2]), extent = (x.size + inner - 1) / inner;
        if (options[2] > 1) add_axis(inner);
        for (int axis = 0; options[1] && axis < y.rank; axis++) add_axis(1);
        return;
      }
      const int axis = take_axis(x, options[0]);
      add_axes(x, 0, axis);
      if (options[1]) add_axis(1);
      require(extent);
      return add_axes(x, axis + 1, rank);
    }
    case CumSum: case Softmax: case TopK: {
      const int axis = take_axis(x, options[0]);
      add_axes(x, 0, rank), turns = extent ? x.size / extent : 0;
      if (operation != TopK) return;
      out.kind = WHOLE, out.shape[axis] = get(y);
      require(0 <= out.shape[axis] && out.shape[axis] <= extent);
      return;
    }
    case Concat: {
      const int along = take_axis(x, options[0]);
      add_axes(x, 0, rank), turns = node.inputs;
      for (int n = 1; n < node.inputs; n++) {
        for (int axis = 0; axis < rank; axis++)
          require(in[n].rank == rank && (axis == along || in[n].shape[axis] == x.shape[axis]));
        out.shape[along] += in[n].shape[along];
      }
      start = along, extent = out.shape[along];
      return;
    }
    case CountNonZero:
      out.kind = WHOLE, require(rank);
      return add_axis((x.size + SEGMENT - 1) / SEGMENT);
    case NonZero: case ListKept: {
      Long total = 0;
      out.kind = WHOLE, turns = operation == NonZero ? y.size : product(x, 0, 2);
      for (int turn = 0; turn < turns; turn++) total += count_of(turn);
      return add_axis(operation == NonZero ? rank : total), add_axis(operation == NonZero ? total : 3);
    }
    case Suppress:
      require(rank == 3 && y.rank == 3 && x.shape[0] == y.shape[0] && x.shape[1] == y.shape[2]);
      require(x.shape[2] == 4 && (!in[3].cells || (0 <= get(in[3]) && get(in[3]) <= 1)));
      out.kind = WHOLE, extent = y.shape[2], inner = 1, turns = product(y, 0, 2);
      return add_axes(y, 0, 2), add_axis(1 + clip(in[2].cells ? in[2].cells->whole : 0, 0, extent));
  }
  for (int n = 0; n < node.inputs; n++) broadcast(in[n].shape, in[n].rank);
  for (int n = 0; n < node.inputs; n++) set_steps(n);
  if (operation == Cast) {  // Its second option says that the result may have fewer bits.
    out.kind = options[0];
    if (out.kind == x.kind && !options[1]) out.cells = x.cells, turns = 0;
  } else if (operation == Where) {
    out.kind = y.kind;
  } else if (operation >= Equal && operation <= Not) {
    out.kind = TRUTH;
  }
}
