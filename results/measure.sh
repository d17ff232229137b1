#!/bin/bash
# measure.sh [NAME...]: time the published tables, or the named ones. Nothing else may be running.
#
# IK and LLAMA_CPP are folders that hold each project's llama-bench and llama-server. IK also holds
# llama-cli, and LLAMA_CPP llama-completion. llama-cpp-python and onnxruntime are installed.
# PORTS is a ports file, beside the folders llama2.c and llama2.mojo.
#
# The working folder holds the GGUF files: Q8_0 from `harness convert` or random_gguf.py, and 4 bits
# from llama-quantize, as people download them.
results=$(dirname "$0") wanted=" $* "
record() {
    [[ $wanted == "  " || $wanted == *" $1 "* ]] || return 0
    harness bench "${@:2}" --json "$results/$1.json"
}
# Each file is timed on the backend that `harness run` chooses for it.
floats=(--backend c_ref --only float32)
quantised=(--backend quant_int8 --only int8)
ports=$(dirname "$PORTS")
ik=(--peer "ik=$IK/llama-bench")
benches=("${ik[@]}" --peer "llama.cpp=$LLAMA_CPP/llama-bench")
servers=(--peer "llama.cpp=$LLAMA_CPP/llama-server" --peer "ik=$IK/llama-server")

record stories stories{260K,15M,110M} "${floats[@]}" "${ik[@]}" --peer llama.cpp --batch 16 \
    --peer "llama2.c=$ports/llama2.c/run" --peer "mojo=$ports/llama2.mojo/llama2-mojo"
record tinyllama tinyllama "${floats[@]}" "${ik[@]}" --workload decode --workload prefill \
    --repeats 3 --budget 20
passes() {
    local common=("${@:3}" "${quantised[@]}" --repeats 3 --budget 30)
    record "$1-decode" "${common[@]}" --workload decode --length "$2"
    record "$1-prefill" "${common[@]}" --workload prefill --length 128
}
# llama.cpp is no faster than ik_llama.cpp on these, so it is left out.
passes smollm2 32 smollm2-{135m,360m}-{q8_0,q4_0}.gguf smollm2-{360m-q4_k_m,1.7b-q4_0}.gguf "${ik[@]}"
# On these families, turning flash attention off gains neither peer more than the noise.
flash=("${benches[@]}" --setting "-fa 1 -rtr 1" --setting "-fa 1")
passes granite 32 granite-{4.0-350m,3.1-1b-a400m}-{q8_0,q4_0}.gguf "${flash[@]}"
passes hybrids 32 {lfm2-350m,qwen3.5-0.8b}-random-{q8_0,q4_0}.gguf "${flash[@]}"
passes gemma 8 gemma-4-e2b-random-{q8_0,q4_0}.gguf "${flash[@]}"
record long-context smollm2-135m-q8_0.gguf "${quantised[@]}" "${benches[@]}" \
    --workload decode --length 32 --depth 2048 --repeats 3 --budget 10

replies=(--workload generate --length 128 --task questions -t 0 "${servers[@]}")
record replies-bf16 smollm2-135m "${floats[@]}" "${replies[@]}"
record replies smollm2-135m-{q8_0,q4_0}.gguf "${quantised[@]}" "${replies[@]}"
record serve smollm2-135m-q8_0.gguf "${quantised[@]}" "${servers[@]}" --workload serve --length 64 \
    --repeats 3 --budget 15
record start smollm2-360m-q4_0.gguf "${quantised[@]}" --workload start \
    --peer "llama.cpp=$LLAMA_CPP/llama-completion" --peer "ik=$IK/llama-cli"
record embed all-minilm-l6-v2 --backend c_ref --backend quant_int8 --workload embed \
    --peer onnxruntime --repeats 3 --budget 10

train=(--workload train --backend c_ref --budget 20 --repeats 3)
record train stories15M "${train[@]}" --peer pytorch --batch 4
record lora smollm2-135m "${train[@]}" --peer peft --lora 16
record ports --ports "$PORTS" --length 64 --repeats 3 --budget 3
