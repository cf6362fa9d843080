#!/bin/sh
# Makes the model folder of an image: bake.sh cpu|gpu model/|stock|none|prepared CHECKPOINT_FOLDER OUT
set -eu
variant=$1 model=$2 folder=$3 out=$4

precision=auto
if [ "$variant" = gpu ]; then precision=float16; fi

case $model in
  model | model/)
    gpt2run prepare --precision "$precision" --out "$out" -- "$folder" || {
      echo "If model/ is or holds a link, copy the files there: builds do not follow links." >&2
      exit 1
    }
    ;;
  prepared) cp -r "$folder" "$out" ;; # by `gpt2run deploy`
  stock) gpt2run prepare --precision "$precision" --out "$out" -- 124M ;;
  none)
    # A folder that is not empty never gives way to the stock model, and the error lists this name.
    mkdir -p "$out"
    touch "$out/no model is baked into this image; set GPT2RUN_MODEL"
    ;;
  *)
    echo "MODEL must be model/, stock or none, not $model" >&2
    exit 1
    ;;
esac
chmod -R a+rX "$out"
