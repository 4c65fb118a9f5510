#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace gradsum {

// A description of one Python object. Nothing is imported or called to make it.
struct PickleValue {
  enum class Kind : uint8_t {
    kOther,  // None, a float, or an integer that is in text or beyond 64 bits
    kInteger,
    kString,
    kSequence,
    kDict,
    kGlobal,
    kCall,  // of a function or a class
    kPersistentId,
  };

  // The value under a string key among `entries`, or null.
  const PickleValue* Find(std::string_view key) const;

  Kind kind = Kind::kOther;
  int64_t integer = 0;
  // A string's bytes, or the "module.name" of a global or of what a call calls.
  std::string_view text;
  std::vector<const PickleValue*> items;
  // Of a dict, or of a call that made one, such as OrderedDict().
  std::vector<std::pair<const PickleValue*, const PickleValue*>> entries;
  // A call's arguments, or a persistent id's contents.
  const PickleValue* arguments = nullptr;
  // What the object's __setstate__ would be given.
  const PickleValue* state = nullptr;
};

// The objects of a pickle of protocol 2 to 5. They may refer to each other in cycles.
class Pickle {
 public:
  // Reads the pickle at `start`. `bytes` must outlive this. Throws an InputError if it is
  // malformed.
  explicit Pickle(std::string_view bytes, size_t start = 0);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const PickleValue& root() const { return *root_; }
  // The position in `bytes` that follows the pickle.
  size_t end() const { return end_; }
  // The contents of every persistent id.
  const std::vector<const PickleValue*>& persistent_ids() const { return persistent_ids_; }

 private:
  class Parser;

  std::deque<PickleValue> values_;
  std::deque<std::string> global_names_;
  std::vector<const PickleValue*> persistent_ids_;
  size_t end_ = 0;
  const PickleValue* root_;
};

}  // namespace gradsum
