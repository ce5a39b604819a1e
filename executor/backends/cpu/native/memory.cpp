#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <new>

#include "require.h"

namespace specphase {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;
constexpr std::size_t kSlabBytes = 128 * kHugePage;

}  // namespace

Mapping::Mapping(std::size_t bytes) : size_(round_up(bytes, kHugePage)) {
  if (bytes > PTRDIFF_MAX) throw std::bad_alloc();
  // The spare huge page allows for alignment, and leaves room for a vector that reads past the end.
  start_ = mmap(nullptr, size_ + kHugePage, PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start_ == MAP_FAILED) throw std::bad_alloc();
  aligned_ = reinterpret_cast<void*>(round_up(reinterpret_cast<std::uintptr_t>(start_), kHugePage));
#ifdef MADV_HUGEPAGE
  madvise(aligned_, size_, MADV_HUGEPAGE);  // This is only advice: a refusal costs speed.
#endif
}

Mapping::~Mapping() { munmap(start_, size_ + kHugePage); }

void* Arena::take(std::size_t bytes) {
  if (slabs_.empty() || bytes > slabs_.back()->size() - used_) {
    slabs_.push_back(std::make_unique<Mapping>(std::max(bytes, kSlabBytes)));
    used_ = 0;
  }
  void* taken = static_cast<char*>(slabs_.back()->data()) + used_;
  used_ += round_up(bytes, kCacheLine);
  return taken;
}

float* Buffer::reserve(std::size_t floats) {
  const std::size_t bytes = checked_product(floats, sizeof(float));
  if (!mapping_ || mapping_->size() < bytes) mapping_ = std::make_unique<Mapping>(bytes);
  return static_cast<float*>(mapping_->data());
}

}  // namespace specphase
