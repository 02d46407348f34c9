// Backups by ACL's copies and memsets alone. With no kernel to fingerprint a page, every page
// counts as changed and is stored raw.
#include "kernels/backup.h"

#include <algorithm>
#include <optional>

#include "ascend/api.h"
#include "core/host_buffer.h"
#include "core/segments.h"

namespace hwsafe::kernels {
namespace {

constexpr std::size_t kPatternBytes = 1 << 20;

// Calls `move(address, offset, bytes, on_device)` for each run of chosen pages that one copy can
// take. Segments may be neighbours, but a copy must stay within one.
template <class Chosen, class Move>
void for_each_run(PageTable table, Chosen chosen, Move move) {
  for (const Page *next = table.pages, *end = next + table.count; next != end;) {
    const Page& first = *next++;
    if (!chosen(first)) continue;
    const auto segment = SegmentTable::instance().find(first.address);
    uint64_t bytes = first.bytes;
    while (segment && next != end && chosen(*next) && next->address == first.address + bytes &&
           next->offset == first.offset + bytes &&
           next->address < segment->address + segment->size) {
      bytes += next++->bytes;
    }
    move(first.address, first.offset, bytes, segment.has_value());
  }
}

// Uploads runs whose pattern no memset can write, from one buffer that is full of it.
class PatternWriter {
 public:
  explicit PatternWriter(Stream stream)
      : stream_(stream), buffer_(kPatternBytes + sizeof(Pattern), stream.device, true) {}
  // The buffer must outlive its uploads, also after a failure.
  ~PatternWriter() {
    give_back([&] { driver::wait(stream_); });
  }

  void write(const FillRun& run) {
    auto* patterns = static_cast<Pattern*>(buffer_.data());
    if (patterns->low != run.pattern_low || patterns->high != run.pattern_high) {
      driver::wait(stream_);
      std::fill_n(patterns, buffer_.size() / sizeof(Pattern),
                  Pattern{run.pattern_low, run.pattern_high});
    }
    const char* in_phase = static_cast<char*>(buffer_.data()) + run.address % sizeof(Pattern);
    for (uint64_t done = 0; done < run.bytes; done += kPatternBytes) {
      driver::upload(run.address + done, in_phase, std::min(kPatternBytes, run.bytes - done),
                     stream_);
    }
  }

 private:
  Stream stream_;
  HostBuffer buffer_;
};

}  // namespace

void prepare_backups(const void*, Stream) {}

void survey(PageTable table, bool, Stream) {
  for (Page* page = table.pages; page != table.pages + table.count; ++page) {
    page->stored = page->bytes;
    page->changed = table.flags[page->extent] = 1;
  }
}

void save(PageTable table, Address extent, Stream stream) {
  const ascend::OnDevice scope(stream.device);
  for_each_run(
      table, [](const Page& page) { return page.changed; },
      [&](Address address, uint32_t offset, uint64_t bytes, bool) {
        HWSAFE_ACL(aclrtMemcpyAsync, reinterpret_cast<void*>(extent + offset), bytes,
                   reinterpret_cast<void*>(address), bytes, ACL_MEMCPY_DEVICE_TO_HOST,
                   stream.handle);
      });
  std::for_each(table.pages, table.pages + table.count, [](Page& page) { page.changed = 0; });
}

// Reading a sleeping tensor restores its pages to host memory.
void restore(PageTable table, Address extent, Stream stream) {
  for_each_run(
      table, [](const Page& page) { return page.address != 0; },
      [&](Address address, uint32_t offset, uint64_t bytes, bool on_device) {
        const auto* stored = reinterpret_cast<const void*>(extent + offset);
        if (on_device) return driver::upload(address, stored, bytes, stream);
        std::memcpy(reinterpret_cast<void*>(address), stored, bytes);
      });
}

void fill(const FillRun* runs, std::size_t count, Stream stream) {
  std::optional<PatternWriter> writer;
  for (const FillRun* run = runs; run != runs + count; ++run) {
    if (is_one_byte(*run)) {
      driver::set_bytes(run->address, uint8_t(run->pattern_low), run->bytes, stream);
    } else {
      (writer ? *writer : writer.emplace(stream)).write(*run);
    }
  }
  // The writer's own wait cannot raise.
  if (writer) driver::wait(stream);
}

}  // namespace hwsafe::kernels
