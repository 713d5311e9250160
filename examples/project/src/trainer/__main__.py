import recipes
import saxpy
import triton

print(f"{recipes.DEFAULT} with Triton {triton.__version__}, and saxpy compiled for {saxpy.architectures()}")
