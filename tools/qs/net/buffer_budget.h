// A limit on the memory that one listener's clients make it hold.
#pragma once

#include <cstddef>

namespace qs::program {

// Up to this size a buffer is not counted, since the limit on connections bounds such memory.
inline constexpr size_t kSmallBufferBytes = size_t{32} << 10;

// Not thread-safe.
class BufferBudget {
 public:
  // One buffer's share, until it is destroyed.
  class Claim {
   public:
    explicit Claim(BufferBudget& budget) : budget_(budget) {}
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;
    ~Claim() { Release(); }

    // Returns false, and changes nothing, if there is no room. A buffer that is the only large one
    // always has room, so that no limit makes a value unreadable.
    [[nodiscard]] bool Resize(size_t bytes) {
      if (bytes <= kSmallBufferBytes) bytes = 0;
      const size_t others = budget_.claimed_bytes_ - bytes_;
      if (bytes > bytes_ && others > 0 && others + bytes > budget_.limit_bytes_) return false;
      budget_.claimed_bytes_ = others + bytes;
      bytes_ = bytes;
      return true;
    }
    void Release() { static_cast<void>(Resize(0)); }
    size_t bytes() const { return bytes_; }

   private:
    BufferBudget& budget_;
    size_t bytes_ = 0;
  };

  explicit BufferBudget(size_t limit_bytes) : limit_bytes_(limit_bytes) {}

 private:
  const size_t limit_bytes_;
  size_t claimed_bytes_ = 0;
};

}  // namespace qs::program
