# python train.py --multirun hydra/launcher=torchrun sync.every=1,10,100
_target_: hydra_plugins.paceline_torchrun.TorchrunLauncher
nproc_per_node: null   # One per GPU, or 2 on CPU
max_restarts: 0
