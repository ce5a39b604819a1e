// These functions check arguments. Python sees a failure as ValueError.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace specphase {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline std::size_t checked_index(std::int64_t index, std::size_t count, const char* what) {
  if (index < 0 || static_cast<std::size_t>(index) >= count) {
    throw std::invalid_argument(std::string(what) + " " + std::to_string(index) + " is outside [0, " +
                                std::to_string(count) + ")");
  }
  return static_cast<std::size_t>(index);
}

inline std::size_t checked_product(std::size_t a, std::size_t b) {
  std::size_t product;
  require(!__builtin_mul_overflow(a, b, &product), "the size exceeds the address space");
  return product;
}

}  // namespace specphase
