// Each of these types of GGUF files fits one of the general formats, with exactly the file's weights.
#pragma once

#include <string>
#include <vector>

#include "formats.h"

namespace specphase {

struct GgmlType {
  const char* name;
  Format format;
  size_t block_inputs, block_bytes;
  // Puts a block into one lane. It is the stripe's block number `index`.
  void (*read)(const std::uint8_t* block, size_t index, size_t lane, PlainStripe& plain);
};

const std::vector<GgmlType>& ggml_types();
const GgmlType& ggml_type(const std::string& name);

}  // namespace specphase
