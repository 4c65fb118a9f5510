#include "common/serialization/pickle.h"

#include <unordered_map>

#include "common/base/input_error.h"
#include "common/serialization/pickle_opcodes.h"

namespace gradsum {

class Pickle::Parser {
 public:
  Parser(std::string_view bytes, size_t start, Pickle& pickle)
      : bytes_(bytes), position_(start), pickle_(pickle) {}

  const PickleValue* Run() {
    while (true) {
      const auto opcode = static_cast<Opcode>(Unsigned(1));
      pickle_.end_ = position_;
      if (opcode == Opcode::kStop) return Pop();
      Apply(opcode);
    }
  }

 private:
  using Kind = PickleValue::Kind;
  using Values = std::vector<const PickleValue*>;

  void Apply(Opcode opcode) {
    using enum Opcode;
    // clang-format off
    switch (opcode) {
      case kProto: Take(1); return;
      case kFrame: Take(8); return;
      case kMark: return marks_.push_back(stack_.size());
      case kPop: Pop(); return;
      case kPopMark: PopToMark(); return;

      case kNone: return Push({});
      case kBinFloat: Take(8); return Push({});
      case kInt: Line(); return Push({});
      case kNewFalse: return PushInteger(0);
      case kNewTrue: return PushInteger(1);
      case kBinInt1: return PushInteger(Unsigned(1));
      case kBinInt2: return PushInteger(Unsigned(2));
      case kBinInt: return PushSigned(4);
      case kLong1: return PushSigned(Unsigned(1));
      case kLong4: return PushSigned(Unsigned(4));
      case kShortBinUnicode: case kShortBinBytes: case kShortBinString: return PushString(Unsigned(1));
      case kBinUnicode: case kBinBytes: case kBinString: return PushString(Unsigned(4));
      case kBinUnicode8: case kBinBytes8: case kByteArray8: return PushString(Unsigned(8));

      case kEmptyTuple: case kEmptyList: case kEmptySet: return PushSequence({});
      case kTuple1: return PushSequence(PopLast(1));
      case kTuple2: return PushSequence(PopLast(2));
      case kTuple3: return PushSequence(PopLast(3));
      case kTuple: case kFrozenSet: return PushSequence(PopToMark());
      case kAppend: return AddItems(PopLast(1));
      case kAppends: case kAddItems: return AddItems(PopToMark());
      case kEmptyDict: return Push({.kind = Kind::kDict});
      case kSetItem: return AddEntries(PopLast(2));
      case kSetItems: return AddEntries(PopToMark());

      case kGlobal: { const std::string_view module = Line(); return PushGlobal(module, Line()); }
      case kStackGlobal: { const Values two = PopLast(2); return PushGlobal(two[0]->text, two[1]->text); }
      case kReduce: case kNewObj: return PushCall(PopLast(2));
      case kNewObjEx: return PushCall(PopLast(3));
      case kBuild: { const PickleValue* state = Pop(); Top()->state = state; return; }
      case kBinPersId: return PushPersistentId(Pop());

      case kBinPut: return Remember(Unsigned(1));
      case kLongBinPut: return Remember(Unsigned(4));
      case kMemoize: return Remember(memo_.size());
      case kBinGet: return Recall(Unsigned(1));
      case kLongBinGet: return Recall(Unsigned(4));
      default: Fail("an unknown opcode");
    }
    // clang-format on
  }

  [[noreturn]] void Fail(const char* what) const {
    throw InputError("its pickle is truncated or damaged: " + std::string(what) + " near byte " +
                     std::to_string(position_) + ". Copy or download it again");
  }

  std::string_view Take(uint64_t size) {
    if (size > bytes_.size() - position_) Fail("it ends early");
    position_ += size;
    return bytes_.substr(position_ - size, size);
  }

  std::string_view Line() {
    const std::string_view line = Take(bytes_.substr(position_).find('\n'));
    Take(1);
    return line;
  }

  uint64_t Unsigned(uint64_t size) {
    uint64_t value = 0;
    for (uint64_t i = 0; i < size; ++i) {
      value |= uint64_t{static_cast<uint8_t>(Take(1)[0])} << 8 * i;
    }
    return value;
  }

  void Push(PickleValue value) {
    stack_.push_back(&pickle_.values_.emplace_back(std::move(value)));
  }
  void PushInteger(int64_t value) { Push({.kind = Kind::kInteger, .integer = value}); }
  void PushString(uint64_t size) { Push({.kind = Kind::kString, .text = Take(size)}); }
  void PushSequence(Values items) { Push({.kind = Kind::kSequence, .items = std::move(items)}); }

  void PushSigned(uint64_t size) {
    if (size == 0) return PushInteger(0);
    if (size > 8) {
      Take(size);
      return Push({});
    }
    const uint64_t unused_bits = 64 - 8 * size;
    PushInteger(static_cast<int64_t>(Unsigned(size) << unused_bits) >> unused_bits);
  }

  void PushGlobal(std::string_view module, std::string_view name) {
    // Otherwise a small pickle could have one long string copied many times.
    constexpr size_t kLongestName = 1000;
    if (module.size() + name.size() > kLongestName) Fail("an overlong name");
    std::string& joined = pickle_.global_names_.emplace_back(module);
    Push({.kind = Kind::kGlobal, .text = joined.append(".").append(name)});
  }

  void PushCall(const Values& callee_and_arguments) {
    const PickleValue& callee = *callee_and_arguments[0];
    Push({.kind = Kind::kCall,
          .text = callee.kind == Kind::kGlobal ? callee.text : "",
          .arguments = callee_and_arguments[1]});
    if (callee.text == "collections.OrderedDict") AddPairs(*callee_and_arguments[1]);
  }

  // Python 2 pickles an OrderedDict as OrderedDict([[key, value], ...]).
  void AddPairs(const PickleValue& arguments) {
    if (arguments.items.empty()) return;
    // Otherwise a small pickle could have one long list copied many times.
    copied_pairs_ += arguments.items[0]->items.size();
    if (copied_pairs_ > position_) Fail("a list that is used too often");
    for (const PickleValue* pair : arguments.items[0]->items) {
      if (pair->items.size() == 2) AddEntries(pair->items);
    }
  }

  void PushPersistentId(const PickleValue* contents) {
    pickle_.persistent_ids_.push_back(contents);
    Push({.kind = Kind::kPersistentId, .arguments = contents});
  }

  void AddItems(const Values& items) {
    Values& target = Top()->items;
    target.insert(target.end(), items.begin(), items.end());
  }

  void AddEntries(const Values& keys_and_values) {
    if (keys_and_values.size() % 2 != 0) Fail("a key without a value");
    for (size_t i = 0; i < keys_and_values.size(); i += 2) {
      Top()->entries.emplace_back(keys_and_values[i], keys_and_values[i + 1]);
    }
  }

  void Remember(uint64_t index) { memo_[index] = Top(); }

  void Recall(uint64_t index) {
    const auto found = memo_.find(index);
    if (found == memo_.end()) Fail("a reference to nothing");
    stack_.push_back(found->second);
  }

  PickleValue* Top() {
    if (stack_.empty()) Fail("an operand is missing");
    return stack_.back();
  }

  const PickleValue* Pop() { return PopLast(1)[0]; }

  Values PopLast(size_t count) {
    if (count > stack_.size()) Fail("an operand is missing");
    Values values(stack_.end() - count, stack_.end());
    stack_.resize(stack_.size() - count);
    return values;
  }

  Values PopToMark() {
    if (marks_.empty() || marks_.back() > stack_.size()) Fail("a mark is missing");
    const size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return PopLast(count);
  }

  std::string_view bytes_;
  size_t position_;
  size_t copied_pairs_ = 0;
  Pickle& pickle_;
  std::vector<PickleValue*> stack_;
  std::vector<size_t> marks_;
  std::unordered_map<uint64_t, PickleValue*> memo_;
};

Pickle::Pickle(std::string_view bytes, size_t start) : root_(Parser(bytes, start, *this).Run()) {}

const PickleValue* PickleValue::Find(std::string_view key) const {
  for (const auto& [name, value] : entries) {
    if (name->kind == Kind::kString && name->text == key) return value;
  }
  return nullptr;
}

}  // namespace gradsum
