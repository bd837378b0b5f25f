"""Speed and memory at full size, on random weights unless a line says otherwise.

python -m experiments.bench flops     # matrix work of a step
python -m experiments.bench operators # how many operators and casts a step issues
python -m experiments.bench scan      # the scan against its peers
python -m experiments.bench step      # a step against the same method on transformers and peft
python -m experiments.bench precision # bfloat16 against float32, on real weights
python -m experiments.bench growth    # whole episodes: their time, memory, and a 100,000-image folder
python -m experiments.bench gpu       # check and time the whole GPU path
"""
