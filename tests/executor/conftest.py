import torch

# The models here are tiny, and OpenMP's spinning threads make them crawl on a busy machine.
torch.set_num_threads(1)
