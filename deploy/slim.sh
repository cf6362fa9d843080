#!/bin/sh
# Takes out of the image's Python environment all that serving never loads, and compiles the rest.
# What stays can still download a model, read any checkpoint, and serve floats.
set -eu
cd /opt/venv/lib/python*/site-packages

# For training, or for parts of TensorFlow that are never imported here.
pip uninstall --quiet --yes gpt-2-simple toposort keras namex optree h5py grpcio libclang \
  wheel setuptools pip
# The headers were needed only to compile the kernels.
rm -rf tensorflow/include tensorflow/xla_aot_runtime_src
# No module that serving imports loads these.
rm -f tensorflow/compiler/mlir/stablehlo/stablehlo_extension.so \
  tensorflow/python/framework/lib_native_proto_caster.so tensorflow/compiler/tf2xla/ops/_xla_ops.so
# TensorFlow imports its profiler's viewer, which is 100 MB, and serving never calls it.
rm tensorflow/python/profiler/internal/_pywrap_profiler_plugin.so
touch tensorflow/python/profiler/internal/_pywrap_profiler_plugin.py
find numpy gevent zope -type d -name tests -prune -exec rm -rf {} +
find tensorflow cryptography gevent hf_xet -type f -name '*.so*' -exec strip --strip-unneeded {} +
python -m compileall -q -f -j 0 -x 'tensorflow/(lite|tools|compiler)/|pygments/lexers/' \
  --invalidation-mode unchecked-hash .
