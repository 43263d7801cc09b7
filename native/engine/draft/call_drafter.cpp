#include "engine/draft/call_drafter.h"

#include <algorithm>

namespace llamaloop {
namespace {

constexpr size_t kMostHabits = 8192;
constexpr size_t kShortValueTokens = 8;
constexpr int kSteadyStreak = 2;

// Scopes share no habits: how fast a reply came would tell of another's values.
uint64_t key_of(const Sequence& sequence, const Choice& choice, bool is_leaving) {
  return (std::hash<std::string>()(sequence.request.scope) ^ choice.mask_hash) + is_leaving;
}

}  // namespace

CallDrafter::CallDrafter(const Vocabulary& vocabulary) : vocabulary_(vocabulary) {}

const CallDrafter::Habit* CallDrafter::habit_of(const Draft& draft, bool is_leaving) const {
  const auto found = habits_.find(key_of(draft.sequence(), *draft.choice(), is_leaving));
  return found == habits_.end() ? nullptr : &found->second;
}

void CallDrafter::offer(const std::vector<Draft*>& drafts) {
  for (Draft* draft : drafts) {
    if (!draft->choice()) continue;
    const Sequence& sequence = draft->sequence();
    const RecentWords& words = words_.try_emplace(&sequence, sequence, vocabulary_).first->second;
    const size_t repeats = draft->choice()->repeats;
    const Habit* arrival = repeats == 0 ? habit_of(*draft, false) : nullptr;
    if (arrival) draft->offer(arrival->token, arrival_rates_[arrival->streak]);

    // The mask may change within a word, as after a number's first digit.
    const auto begun = words.begun(*draft);
    if (begun && begun->written < begun->word->tokens.size()) {
      draft->offer(begun->word->tokens[begun->written], word_rest_rate_);
    } else if (begun || repeats > 0) {
      if (begun && begun->word->next) draft->offer(*begun->word->next, after_word_rate_);
      if (const Habit* exit = habit_of(*draft, true))
        draft->offer(exit->token, leaving_rates_[begun.has_value()][repeats <= kShortValueTokens]);
    } else if (!arrival || arrival->streak < kSteadyStreak) {
      offer_first_word(*draft, words);
    }
  }
}

void CallDrafter::offer_first_word(Draft& draft, const RecentWords& words) {
  const auto unused = words.unused(draft);
  if (unused.empty()) return;
  // Numbers and listed values leave few words to choose from.
  if (unused.size() <= 2) return draft.offer(unused[0]->tokens[0], only_word_rate_);
  const auto name = std::find_if(unused.begin(), unused.end(), [](auto word) { return word->is_name; });
  if (name != unused.end()) draft.offer((*name)->tokens[0], name_rate_);
  // A vocabulary lists common pieces first.
  const auto rarity = [](auto word) {
    return std::pair(!word->is_name * word->tokens.size(), word->tokens[0]);
  };
  const auto rare =
      std::max_element(unused.begin(), unused.end(), [&](auto a, auto b) { return rarity(a) < rarity(b); });
  draft.offer((*rare)->tokens[0], rare_word_rate_);
}

void CallDrafter::note_end(const Sequence& sequence) {
  words_.erase(&sequence);
  if (habits_.size() > kMostHabits) habits_.clear();
  const std::vector<Choice>& choices = sequence.choices;
  for (size_t i = 0; i < choices.size(); i++) {
    const bool leaves =
        i + 1 < choices.size() ? choices[i + 1].repeats == 0 : sequence.update.finish == Finish::kStop;
    if (choices[i].repeats > 0 && !leaves) continue;
    Habit& habit = habits_[key_of(sequence, choices[i], choices[i].repeats > 0)];
    const bool is_kept = habit.streak < 0 || habit.token == choices[i].token;
    habit.streak = is_kept ? std::min(std::max(habit.streak, 0) + 1, kLongestStreak) : 0;
    habit.token = choices[i].token;
  }
}

}  // namespace llamaloop
