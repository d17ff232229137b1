#!/bin/bash
# measure.sh [NAME...]: time the published tables, or the named ones. Nothing else may be running.
#
# IK and LLAMA_CPP are folders that hold each project's llama-server. IK also holds llama-bench and
# llama-cli, and LLAMA_CPP llama-completion. llama-cpp-python and openvino-genai are installed.
# PORTS is a ports file, beside the folders llama2.c and llama2.mojo. The working folder holds the
# GGUF files: Q8_0 from `harness convert`, and 4 bits from llama-quantize, as people download them.
results=$(dirname "$0") wanted=" $* "
record() {
    [[ $wanted == "  " || $wanted == *" $1 "* ]] || return 0
    harness bench "${@:2}" --json "$results/$1.json"
}
ours=(--backend c_ref --backend quant_int8)
gguf=(--peer llama.cpp --peer "ik=$IK/llama-bench")
ports=$(dirname "$PORTS")
others=(--peer "llama2.c=$ports/llama2.c/run" --peer "llama2.c-int8=$ports/llama2.c/runq")
others+=(--peer "mojo=$ports/llama2.mojo/llama2-mojo")
servers=(--peer "llama.cpp=$LLAMA_CPP/llama-server" --peer "ik=$IK/llama-server")
int8=(--backend quant_int8 --only int8 --repeats 3 --budget 15)
small=(smollm2-{135m,360m}-{q8_0,q4_k_m,q4_0}.gguf {qwen3-0.6b,gemma-3-270m}-random-{q8_0,q4_0}.gguf)
large=(smollm2-1.7b-{q4_k_m,q4_0}.gguf {smollm3-3b,granite-3.3-2b}-{q8_0,q4_0}.gguf)
standard=("${ours[@]}" "${gguf[@]}" "${others[@]}" --batch 16)

record standard stories{260K,15M,42M,110M} "${standard[@]}" --backend numba --backend pure_python
for precision in float32 int8; do # apart, so that more contenders fit in memory together
    record "tinyllama-$precision" tinyllama "${standard[@]}" --only $precision
done
record gguf-decode "${small[@]}" "${large[@]}" "${int8[@]}" "${gguf[@]}" --workload decode
record gguf-prefill "${small[@]}" "${int8[@]}" "${gguf[@]}" --peer openvino \
    --workload prefill --length 128
prefill=("${int8[@]}" --workload prefill --length 64 --budget 30)
record large-prefill smollm2-1.7b-q4_0.gguf smollm3-3b-{q8_0,q4_0}.gguf "${prefill[@]}" \
    --peer "ik=$IK/llama-bench"
record granite-prefill granite-3.3-2b-{q8_0,q4_0}.gguf "${prefill[@]}" --peer llama.cpp
# A peer runs once for each of its settings. With TinyLlama in float32 and SmolLM3, only one peer
# fits in memory beside us. SmolLM2-1.7B fits, and is simply timed again.
record large-decode smollm2-1.7b-q4_0.gguf smollm3-3b-{q8_0,q4_0}.gguf "${int8[@]}" --workload decode \
    --peer "ik=$IK/llama-bench"
record tinyllama-ik tinyllama --backend c_ref --only float32 --workload decode --workload prefill \
    --peer "ik=$IK/llama-bench"
record long-context smollm2-135m "${ours[@]}" "${gguf[@]}" --workload decode --depth 4096 \
    --cache float16 --repeats 3 --budget 10

record replies-135m smollm2-135m --workload generate --length 128 --task questions -t 0 \
    "${ours[@]}" "${servers[@]}" --peer openvino
record start smollm2-360m-q4_0.gguf --backend quant_int8 --only int8 --workload start \
    --peer "llama.cpp=$LLAMA_CPP/llama-completion" --peer "ik=$IK/llama-cli"
record serve smollm2-{135m,360m}-q8_0.gguf "${int8[@]}" "${servers[@]}" --workload serve --length 64

train=(--workload train --backend c_ref --budget 20)
record train-1 baby stories110M "${train[@]}" --peer pytorch --batch 1
record train-4 stories15M "${train[@]}" --peer pytorch --batch 4
record train-8 baby "${train[@]}" --peer pytorch --batch 8
record lora smollm2-135m "${train[@]}" --peer peft --lora 16 --repeats 3
record ports --ports "$PORTS" --length 64 --repeats 3 --budget 3
