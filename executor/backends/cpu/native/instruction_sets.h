// Which kernels this processor can run.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace specphase {

// From the plainest to the best.
std::vector<std::string> instruction_sets();

const Kernels& kernels_for(const std::string& instruction_set);

}  // namespace specphase
