#include "instruction_sets.h"

#include <stdexcept>

namespace specphase {
namespace {

std::vector<const Kernels*> runnable_kernels() {
  std::vector<const Kernels*> found{&kPortableKernels};
#ifdef __x86_64__
  // These also check that the operating system saves the wide registers. Every processor with AVX2 has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back(&kAvx2Kernels);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni")) {
    found.push_back(&kAvx512Kernels);
  }
#endif
  return found;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* kernels : runnable_kernels()) names.emplace_back(kernels->name);
  return names;
}

const Kernels& kernels_for(const std::string& instruction_set) {
  for (const Kernels* kernels : runnable_kernels()) {
    if (instruction_set == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run " + instruction_set);
}

}  // namespace specphase
