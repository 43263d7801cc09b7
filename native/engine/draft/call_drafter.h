#pragma once

#include <unordered_map>

#include "engine/draft/drafter.h"
#include "engine/draft/recent_words.h"

namespace llamaloop {

// Guesses under a grammar: values from the words of recent messages, and the marks around them from habit.
//
// A mask stands for a place in the grammar, such as inside an object's last string. A habit is the token that
// the model usually writes on arriving there, or usually leaves by.
class CallDrafter : public Drafter {
 public:
  explicit CallDrafter(const Vocabulary& vocabulary);

  void offer(const std::vector<Draft*>& drafts) override;
  void note_end(const Sequence& sequence) override;

 private:
  static constexpr int kLongestStreak = 5;

  struct Habit {
    Token token = 0;
    int streak = -1;  // how often it has come again since it first did
  };

  const Habit* habit_of(const Draft& draft, bool is_leaving) const;
  void offer_first_word(Draft& draft, const RecentWords& words);

  const Vocabulary& vocabulary_;
  std::unordered_map<uint64_t, Habit> habits_;
  std::unordered_map<const Sequence*, RecentWords> words_;
  HitRate arrival_rates_[kLongestStreak + 1] = {0.2, 0.75, 0.9, 0.93, 0.95, 0.99};
  HitRate leaving_rates_[2][2] = {{0.05, 0.2}, {0.2, 0.85}};  // after a whole word or not; soon or not
  HitRate only_word_rate_{0.85}, name_rate_{0.5}, rare_word_rate_{0.4};
  HitRate word_rest_rate_{0.95}, after_word_rate_{0.25};
};

}  // namespace llamaloop
