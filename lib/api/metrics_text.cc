// Prometheus's text format, version 0.0.4.
#include <cmath>
#include <string>
#include <string_view>

#include "absl/strings/str_replace.h"
#include "lib/util/status.h"
#include "qs/metrics.h"

namespace qs {
namespace {

std::string Number(double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value > 0 ? "+Inf" : "-Inf";
  return fmt::format("{}", value);
}

std::string Escape(const std::string& text, bool quoted) {
  return absl::StrReplaceAll(text, {{"\\", "\\\\"}, {"\n", "\\n"}, {"\"", quoted ? "\\\"" : "\""}});
}

const char* TypeName(MetricType type) {
  if (type == MetricType::kCounter) return "counter";
  return type == MetricType::kGauge ? "gauge" : "histogram";
}

void AppendLine(std::string& text, std::string_view name, const MetricLabels& labels,
                double value) {
  text += name;
  char separator = '{';
  for (const auto& [label, content] : labels) {
    text += fmt::format("{}{}=\"{}\"", separator, label, Escape(content, /*quoted=*/true));
    separator = ',';
  }
  text += fmt::format("{} {}\n", labels.empty() ? "" : "}", Number(value));
}

void AppendHistogram(std::string& text, const std::string& name, const MetricSample& sample) {
  MetricLabels labels = sample.labels;
  labels.emplace_back("le", "");
  uint64_t count = 0;
  for (const HistogramBucket& bucket : sample.buckets) {
    count += bucket.count;
    labels.back().second = Number(bucket.upper_bound);
    AppendLine(text, name + "_bucket", labels, static_cast<double>(count));
  }
  AppendLine(text, name + "_sum", sample.labels, sample.value);
  AppendLine(text, name + "_count", sample.labels, static_cast<double>(count));
}

}  // namespace

std::string Metrics::ToPrometheusText() const {
  std::string text;
  for (const MetricFamily& family : families_) {
    text += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", family.name,
                        Escape(family.help, /*quoted=*/false), TypeName(family.type));
    for (const MetricSample& sample : family.samples) {
      if (family.type == MetricType::kHistogram) {
        AppendHistogram(text, family.name, sample);
      } else {
        AppendLine(text, family.name, sample.labels, sample.value);
      }
    }
  }
  return text;
}

}  // namespace qs
