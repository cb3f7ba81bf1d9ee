// The benchmarks of a proxy. Each prints its figures, and throws if an answer is wrong.
#pragma once

#include <string>

#include "bench/support/data.h"

namespace qs::bench {

// What is stored, in space.cc.
void ReadBack(const std::string& records_file);
void HitRatios(const std::string& trace_file);
void RealHitRatio(const std::string& trace_file, double cached_share);
void DiskUse(const std::string& records_file);
void DiskUse(const Synthetic& data);
void Limits();
void Compression(const std::string& records_file);

// What reaches a replica with relays and without, in relays.cc. 0 requests mean all.
void RelayTiers(const std::string& trace_file, size_t requests);

// How long it takes, in speed.cc.
void TailLatency(const Synthetic& data);
void MissLatency();

}  // namespace qs::bench
