// Memory comes zeroed and in huge pages, which the operating system commits when it is first touched.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

namespace specphase {

constexpr std::size_t kCacheLine = 64;

constexpr std::size_t round_up(std::size_t value, std::size_t step) {
  return (value + step - 1) / step * step;
}

class Mapping {
 public:
  explicit Mapping(std::size_t bytes);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  void* data() const { return aligned_; }
  std::size_t size() const { return size_; }

 private:
  void *start_, *aligned_;
  std::size_t size_;
};

// An arena lets small matrices share huge pages.
class Arena {
 public:
  void* take(std::size_t bytes);

 private:
  std::vector<std::unique_ptr<Mapping>> slabs_;
  std::size_t used_ = 0;  // This many bytes of the last slab are taken.
};

// A buffer is working memory that is kept between calls. Growing it discards the contents.
class Buffer {
 public:
  float* reserve(std::size_t floats);

 private:
  std::unique_ptr<Mapping> mapping_;
};

}  // namespace specphase
