// How a program that loads this bundle's engine itself must launch it.
//
// From compute capability 9.0, a plain enqueueV3() lets a kernel start before the one ahead of it
// has ended (programmatic dependent launch). On a busy GPU some of TensorRT's kernels then read
// stale data, and the outputs are wrong now and then. The engine was validated and timed with no
// such overlap. To launch it the same way, do this for each execution context, and again whenever
// a shape or an address changes:
//
//   context->enqueueV3(stream);  // Sets the context up. Do not use this run's outputs.
//   cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
//   context->enqueueV3(stream);
//   cuStreamEndCapture(stream, &graph);
//   trtforge::use_full_dependencies(graph);
//   cuGraphInstantiate(&launchable, graph, 0);
//
// Each inference is then cuGraphLaunch(launchable, stream). If any of those calls fails, give the
// context an IProfiler and call enqueueV3(): its events keep the layers apart.
//
// trtforge.Engine and trtforge.Predictor do all this themselves. This file needs CUDA 13.
#pragma once

#include <cuda.h>

#include <set>
#include <utility>
#include <vector>

namespace trtforge {

// Replaces each programmatic edge of a graph with a full dependency.
inline CUresult use_full_dependencies(CUgraph graph) {
  size_t count = 0;
  if (CUresult error = cuGraphGetEdges(graph, nullptr, nullptr, nullptr, &count)) return error;
  std::vector<CUgraphNode> from(count), to(count);
  std::vector<CUgraphEdgeData> data(count);
  if (count == 0) return CUDA_SUCCESS;
  if (CUresult error = cuGraphGetEdges(graph, from.data(), to.data(), data.data(), &count))
    return error;
  std::set<std::pair<CUgraphNode, CUgraphNode>> full;
  for (size_t at = 0; at < count; ++at)
    if (data[at].type == CU_GRAPH_DEPENDENCY_TYPE_DEFAULT) full.insert({from[at], to[at]});
  for (size_t at = 0; at < count; ++at) {
    if (data[at].type == CU_GRAPH_DEPENDENCY_TYPE_DEFAULT) continue;
    if (CUresult error = cuGraphRemoveDependencies(graph, &from[at], &to[at], &data[at], 1))
      return error;
    if (!full.insert({from[at], to[at]}).second) continue;
    if (CUresult error = cuGraphAddDependencies(graph, &from[at], &to[at], nullptr, 1))
      return error;
  }
  return CUDA_SUCCESS;
}

}  // namespace trtforge
