# Edit this file, run `dvc repro`, and read reports/report.html.

models:
  resnet18:
    source: timm:resnet18.a1_in1k # or data/net.onnx, .pt2, .keras, hf:ORG/NAME, module:function
    data: sample:photos           # or a folder of images, .npz, .csv, .jsonl, module:function

precisions: [fp32, fp16, int8]    # also tf32, bf16, fp8
batch_sizes: [1, 8, 32]

# Everything below is a default, and may be left out.

export:
  opset: 20                 # for models exported from a framework

dataset:
  calibration_samples: 64   # held out from evaluation; at most a quarter of the data
  evaluation_samples: null  # null is all the rest, or 250 of generated data
  seed: 0

lower:
  calibration: max          # or entropy; for int8 and fp8

build:
  runtime: auto             # or tensorrt, tensorrt-rtx
  profile: static           # one engine per batch size; dynamic is one for them all
  optimization_level: 3     # 0 to 5
  workspace_mib: null       # null is TensorRT's own limit

validate:
  tolerances: {}            # per precision, such as {int8: {min_agreement: 0.98}}
  always_emulate: false     # on a GPU, emulate the cells that pass too

benchmark:
  warmup_ms: 200
  duration_s: 3             # at least this long,
  iterations: 10            # and at least this many

gate:
  require_engine: false     # refuse cells that only emulation has checked
  max_latency_ms: null      # median GPU time per batch
  max_engine_mib: null
