# Settings belong in params.yaml. The probe turns them, with the hardware, library versions, code
# and data that each stage uses, into one small key per stage under models/keys.
vars:
  - run: env PATH="$PATH:.venv/bin" trtforge stage

stages:
  # These three make no stage. DVC reads these keys before trtforge can, and quotes the name of the
  # first stage that it cannot make, so each name is a message.
  "\n\nparams.yaml needs the key `models`, with a block for each model.\n\n":
    matrix: {first: ["${models}"], none: []}
    cmd: "true"
  "\n\nparams.yaml needs the key `precisions`, with a list such as [fp32, fp16].\n\n":
    matrix: {first: ["${precisions[0]}"], none: []}
    cmd: "true"
  "\n\nparams.yaml needs the key `batch_sizes`, with a list such as [1, 8].\n\n":
    matrix: {first: ["${batch_sizes[0]}"], none: []}
    cmd: "true"

  probe:
    cmd: ${run} stages/probe.py
    always_changed: true
    params:
      - params.yaml:
    outs:
      - models/keys:
          cache: false
          persist: true # A second run, which the probe turns away, must not take the first's keys.

  export:
    foreach: ${models} # Unlike a matrix, this reports a value that is not a block.
    do:
      desc: "Export a model to ONNX."
      cmd: ${run} stages/export.py --model ${key}
      deps:
        - stages/export.py
        - models/keys/export-${key}.json
      outs:
        - models/export/${key}

  check:
    matrix:
      model: ${models}
    desc: "List all that stops the model, and see whether TensorRT imports it whole."
    cmd: ${run} stages/check.py --model ${item.model}
    deps:
      - stages/check.py
      - models/keys/check-${item.model}.json
      - models/export/${item.model}
    outs:
      - models/check/${item.model}

  dataset:
    matrix:
      model: ${models}
    desc: "Turn the data into calibration and evaluation samples."
    cmd: ${run} stages/dataset.py --model ${item.model}
    deps:
      - stages/dataset.py
      - models/keys/dataset-${item.model}.json
      - models/export/${item.model}
      - models/check/${item.model}
    outs:
      - models/dataset/${item.model}

  prepare:
    matrix:
      model: ${models}
    desc: "Convert the graph for TensorRT, find its batch axes, and split it if need be."
    cmd: ${run} stages/prepare.py --model ${item.model}
    deps:
      - stages/prepare.py
      - models/keys/prepare-${item.model}.json
      - models/export/${item.model}
      - models/check/${item.model}
      - models/dataset/${item.model}/calibration
    outs:
      - models/prepared/${item.model}

  reference:
    matrix:
      model: ${models}
    desc: "Compute the outputs that engines are compared with."
    cmd: ${run} stages/reference.py --model ${item.model}
    deps:
      - stages/reference.py
      - models/keys/reference-${item.model}.json
      - models/export/${item.model}
      - models/dataset/${item.model}
      - models/prepared/${item.model}
    outs:
      - models/reference/${item.model}

  score:
    matrix:
      model: ${models}
    desc: "Try your metric on the reference, and check `scores`. With neither it is idle."
    cmd: ${run} stages/score.py --model ${item.model}
    deps:
      - stages/score.py
      - models/keys/score-${item.model}.json
      - models/dataset/${item.model}
      - models/reference/${item.model}
    outs:
      - models/score/${item.model}

  support:
    matrix:
      precision: ${precisions}
    desc: "Find what this TensorRT builds at one precision."
    cmd: ${run} stages/support.py --precision ${item.precision}
    deps:
      - stages/support.py
      - models/keys/support-${item.precision}.json
    outs:
      - models/support/${item.precision}

  lower:
    matrix:
      model: ${models}
      precision: ${precisions}
    desc: "Lower the graph to one precision."
    cmd: ${run} stages/lower.py --model ${item.model} --precision ${item.precision}
    deps:
      - stages/lower.py
      - models/keys/lower-${item.model}-${item.precision}.json
      - models/prepared/${item.model}
      - models/dataset/${item.model}/calibration
      - models/support/${item.precision}
    outs:
      - models/lowered/${item.model}/${item.precision}

  dynamic_search:
    matrix:
      model: ${models}
      precision: ${precisions}
    desc: "For auto with a dynamic profile, search once for all batch sizes. Otherwise it is idle."
    cmd: ${run} stages/dynamic_search.py --model ${item.model} --precision ${item.precision}
    deps:
      - stages/dynamic_search.py
      - models/keys/dynamic_search-${item.model}-${item.precision}.json
      - models/prepared/${item.model}
      - models/dataset/${item.model}/calibration
      - models/support/${item.precision}
    outs:
      - models/dynamic_search/${item.model}/${item.precision}

  search:
    matrix:
      model: ${models}
      precision: ${precisions}
      batch: ${batch_sizes}
    desc: "For auto, find the fastest recipe that is accurate. For other precisions it is idle."
    cmd: ${run} stages/search.py --model ${item.model} --precision ${item.precision} --batch ${item.batch}
    deps:
      - stages/search.py
      - models/keys/search-${item.model}-${item.precision}-${item.batch}.json
      - models/prepared/${item.model}
      - models/dataset/${item.model}/calibration
      - models/support/${item.precision}
      - models/dynamic_search/${item.model}/${item.precision}
    outs:
      - models/search/${item.model}/${item.precision}/${item.batch}

  dynamic_build:
    matrix:
      model: ${models}
      precision: ${precisions}
    desc: "With a dynamic profile, build one engine for all batch sizes. Otherwise it is idle."
    cmd: ${run} stages/dynamic_build.py --model ${item.model} --precision ${item.precision}
    deps:
      - stages/dynamic_build.py
      - models/keys/dynamic_build-${item.model}-${item.precision}.json
      - models/lowered/${item.model}/${item.precision}
      - models/dynamic_search/${item.model}/${item.precision}
    outs:
      - models/dynamic_engines/${item.model}/${item.precision}

  build:
    matrix:
      model: ${models}
      precision: ${precisions}
      batch: ${batch_sizes}
    desc: "Build one engine, or copy the dynamic one."
    cmd: ${run} stages/build.py --model ${item.model} --precision ${item.precision} --batch ${item.batch}
    deps:
      - stages/build.py
      - models/keys/build-${item.model}-${item.precision}.json
      - models/lowered/${item.model}/${item.precision}
      - models/search/${item.model}/${item.precision}/${item.batch}
      - models/dynamic_engines/${item.model}/${item.precision}
    outs:
      - models/engines/${item.model}/${item.precision}/${item.batch}

  validate:
    matrix:
      model: ${models}
      precision: ${precisions}
      batch: ${batch_sizes}
    desc: "Compare one engine with the reference."
    cmd: ${run} stages/validate.py --model ${item.model} --precision ${item.precision} --batch ${item.batch}
    deps:
      - stages/validate.py
      - models/keys/validate-${item.model}-${item.precision}.json
      - models/dataset/${item.model}
      - models/prepared/${item.model}
      - models/reference/${item.model}
      - models/lowered/${item.model}/${item.precision}
      - models/search/${item.model}/${item.precision}/${item.batch}
      - models/engines/${item.model}/${item.precision}/${item.batch}
    outs:
      - models/results/validation/${item.model}/${item.precision}/${item.batch}

  benchmark:
    matrix:
      model: ${models}
      precision: ${precisions}
      batch: ${batch_sizes}
    desc: "Time one engine."
    cmd: ${run} stages/benchmark.py --model ${item.model} --precision ${item.precision} --batch ${item.batch}
    deps:
      - stages/benchmark.py
      - models/keys/benchmark-${item.model}.json
      - models/dataset/${item.model}/evaluation
      - models/dataset/${item.model}/items
      - models/engines/${item.model}/${item.precision}/${item.batch}
      - models/results/validation/${item.model}/${item.precision}/${item.batch}/rebuilt
    outs:
      - models/results/timing/${item.model}/${item.precision}/${item.batch}

  baseline:
    matrix:
      model: ${models}
      batch: ${batch_sizes}
    desc: "Time the model in ONNX Runtime on the CPU."
    cmd: ${run} stages/baseline.py --model ${item.model} --batch ${item.batch}
    deps:
      - stages/baseline.py
      - models/keys/baseline-${item.model}.json
      - models/dataset/${item.model}/evaluation
      - models/prepared/${item.model}
    outs:
      - models/results/baseline/${item.model}/${item.batch}

  parity:
    matrix:
      model: ${models}
    desc: "Compare the fp32 program\u0027s answers with those of the model\u0027s own library."
    cmd: ${run} stages/parity.py --model ${item.model}
    deps:
      - stages/parity.py
      - models/keys/parity-${item.model}.json
      - models/export/${item.model}
      - models/dataset/${item.model}/items
      - models/prepared/${item.model}
    outs:
      - models/results/parity/${item.model}

  library:
    matrix:
      model: ${models}
    desc: "Time the model\u0027s own library on the GPU."
    cmd: ${run} stages/library.py --model ${item.model}
    deps:
      - stages/library.py
      - models/keys/library-${item.model}.json
      - models/export/${item.model}
      - models/dataset/${item.model}/items
    outs:
      - models/results/library/${item.model}

  report:
    desc: "Write the report."
    cmd: ${run} stages/report.py
    deps:
      - stages/report.py
      - models/keys/report.json
      - models/results
    outs:
      - reports/report.html
      - reports/report.md:
          cache: false
      - reports/results.csv:
          cache: false
      - reports/metrics.json:
          cache: false
      - reports/junit.xml:
          cache: false
      - reports/results.json:
          cache: false

  gate:
    desc: "Fail unless there is an engine to ship."
    cmd: ${run} stages/gate.py
    deps:
      - stages/gate.py
      - models/keys/gate.json
      - reports/results.json
    outs:
      - models/gate

  package:
    desc: "Bundle the recommended engines."
    cmd: ${run} stages/package.py
    deps:
      - stages/package.py
      - models/keys/package.json
      - reports/results.json
      - models/gate
    outs:
      - models/package

metrics:
  - reports/metrics.json

plots:
  - Relative error:
      template: bar_horizontal
      x: relative_error
      y:
        reports/results.csv: cell
  - GPU time per batch (ms):
      template: bar_horizontal
      x: latency_median_ms
      y:
        reports/results.csv: cell

# Written by trtforge (865ebbf30406). `trtforge upgrade` renews it.
