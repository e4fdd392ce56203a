# Edit this file, run `trtforge run` (or `dvc repro`), and read reports/report.html.

models:
  resnet18:
    source: timm:resnet18.a1_in1k # or data/net.onnx, .pt2, .keras, hf:ORG/NAME, module:function
    data: sample:photos           # or a folder of images, .npz, .csv, .jsonl, module:function
    # For a detector, segmenter, tagger, reader, ranker or speech model, see docs/tasks.md:
    # task: detection             # an hf: source says this itself
    # labels: data/coco.json      # or a folder of YOLO files or masks
    # scores: {map: {at_least: 0.35, max_loss: 0.005}}

precisions: [fp32, fp16]          # also tf32, bf16, int8, fp8, int4, auto
batch_sizes: [1, 8, 32]

# Everything below is a default, and may be left out.

export:
  opset: 20                 # for models exported from a framework

dataset:
  calibration_samples: 64   # held out where a precision calibrates; at most a quarter of the data
  evaluation_samples: null  # null is all the rest, or 250 of generated data
  seed: 0

lower:
  calibration: max          # or entropy; for int8 and fp8
  repair: null              # keep layers wider to pass; null is at 16 bits, and at 8 where you set a budget
  repair_seconds: 300       # for a 16-bit cell that fails

auto:
  seconds: 150              # to search, for each model and batch size
  precisions: [fp16, bf16, fp8, int8]

build:
  runtime: auto             # or tensorrt, tensorrt-rtx
  profile: static           # one engine per batch size; dynamic is one for them all
  optimization_level: 3     # 0 to 5
  workspace_mib: null       # null is TensorRT's own limit
  timeout_s: 3600           # for one engine

validate:
  tolerances: {}            # per precision, such as {int8: {min_agreement: 0.98}}
  always_emulate: false     # on a GPU, emulate the cells that pass too
  runs_under_load: 3000     # on a busy GPU, each compared with a quiet run
  workaround_seconds: 600   # to find a way around a fault of TensorRT's; 0 does not look

benchmark:
  warmup_ms: 200
  duration_s: null          # null times until the median is known; a number, for that long
  iterations: 10            # the fewest runs
  streams: [1]              # such as [1, 2, 4], to find the most throughput
  cold_l2: false            # empty the GPU's L2 cache before each run
  export_times: false       # keep raw timings, as trtexec's --exportTimes does
  items: true               # also time the whole way, from files or texts to answers

report:
  max_p99_ms: null          # the limit under which the most throughput is recommended
  beside: []                # other machines' results: files, or git revisions

gate:
  require_engine: false     # refuse cells that only emulation has checked
  max_latency_ms: null      # median GPU time per batch
  max_engine_mib: null
  max_relative_error: null
  min_agreement: null       # 0 to 1
  min_top1: null            # percent
  max_top1_drop: null       # points

package:
  allow_emulated: false     # package engines that no GPU has run
  triton: true
  cpu: true                 # add the ONNX graph, so that a bundle runs with no GPU too
