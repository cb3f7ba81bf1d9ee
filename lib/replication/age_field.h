// The age of a view in a message, where a missing field means that it is unknown.
#pragma once

#include "absl/time/time.h"

namespace qs::internal {

template <typename Message>
absl::Duration AgeOf(const Message& message) {
  return message.has_age_micros() ? absl::Microseconds(message.age_micros())
                                  : absl::InfiniteDuration();
}

template <typename Message>
void SetAge(Message& message, absl::Duration age) {
  if (age != absl::InfiniteDuration()) message.set_age_micros(absl::ToInt64Microseconds(age));
}

}  // namespace qs::internal
