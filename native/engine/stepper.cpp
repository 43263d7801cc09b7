#include "engine/stepper.h"

#include <algorithm>
#include <map>
#include <stdexcept>
#include <thread>
#include <utility>

namespace llamaloop {
namespace {

// A failure in work for one sequence ends that sequence alone.
template <class Work>
void guarded(Sequence& sequence, Work work) {
  try {
    work();
  } catch (const std::exception& error) {
    sequence.update.finish.reset();
    sequence.finish(Finish::kError, error.what());
    sequence.update.grammar_is_at_fault = dynamic_cast<const GrammarError*>(&error) != nullptr;
  }
}

// llama.cpp aborts the process on ids outside the vocabulary.
const char* fault_in(const Request& request, const Vocabulary& vocabulary, size_t context_tokens) {
  const auto is_known = [&](Token token) { return vocabulary.contains(token); };
  const auto& bias = request.sampling.logit_bias;
  if (request.prompt.empty()) return "the prompt is empty";
  if (request.prompt.size() >= context_tokens) return "the prompt does not fit the context";
  const auto are_known = [&](const Tokens& all) { return std::all_of(all.begin(), all.end(), is_known); };
  if (!are_known(request.prompt) || !are_known(request.draft_hints) ||
      !are_known(request.sampling.avoided_first) ||
      !std::all_of(bias.begin(), bias.end(), [&](const auto& entry) { return is_known(entry.first); })) {
    return "a token is outside the vocabulary";
  }
  const auto& chunks = request.chunks;
  if (request.replayed > request.prompt.size() ||
      !std::is_sorted(chunks.begin(), chunks.end(), [](Chunk a, Chunk b) { return a.end < b.end; }) ||
      (!chunks.empty() && chunks.back().end > request.prompt.size())) {
    return "a position is outside the prompt";
  }
  return nullptr;
}

}  // namespace

Stepper::Stepper(const Model& model, const Vocabulary& vocabulary, const Levers& levers)
    : model_(model),
      vocabulary_(vocabulary),
      levers_(levers),
      cache_(model, levers.reuse, levers.ram_bytes, levers.disk) {}

void Stepper::submit(Request request) {
  const char* fault = fault_in(request, vocabulary_, model_.context_tokens);
  if (fault) request.replayed = 0, request.chunks = {};
  Sequence& sequence = sequences_.emplace_back(std::move(request), vocabulary_, model_.context_tokens);
  if (fault) sequence.finish(Finish::kError, fault);
}

Sequence* Stepper::find(RequestId id) {
  const auto found = std::find_if(sequences_.begin(), sequences_.end(), [&](const Sequence& sequence) {
    return sequence.request.id == id && !sequence.is_finished();
  });
  return found == sequences_.end() ? nullptr : &*found;
}

void Stepper::cancel(RequestId id) {
  if (Sequence* sequence = find(id)) sequence->finish(Finish::kCancelled);
}

void Stepper::finish_all(Finish reason, const std::string& error) {
  for (Sequence& sequence : sequences_) sequence.finish(reason, error);
}

void Stepper::acknowledge(RequestId id, size_t tokens_read) {
  if (Sequence* sequence = find(id)) sequence->acknowledged = std::min(tokens_read, sequence->generated);
}

bool Stepper::tidy() { return cache_.tidy(sequences_.empty()); }

bool Stepper::step() {
  const bool has_restored = admit_waiting();
  std::vector<Share> shares = plan();
  if (shares.empty()) {
    // A mask may have become ready since the plan was made, so this does not ask whether one is awaited.
    const bool has_work = std::any_of(sequences_.begin(), sequences_.end(), [](const Sequence& sequence) {
      return sequence.slot >= 0 && !sequence.is_finished() && sequence.has_slow_grammar();
    });
    if (has_work) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    return has_work || has_restored;
  }
  try {
    decode(shares);
  } catch (const std::exception& error) {
    for (const Share& share : shares) share.sequence->finish(Finish::kError, error.what());
    return true;
  }
  for (const Share& share : shares) guarded(*share.sequence, [&] { advance(share); });
  return true;
}

// In order of arrival within a scope. Between scopes, the one with the fewest ahead of it goes first.
std::vector<Sequence*> Stepper::waiting_in_fair_order() {
  std::map<std::string_view, size_t> ahead;
  for (const Sequence& sequence : sequences_) ahead[sequence.request.scope] += sequence.slot >= 0;
  std::multimap<size_t, Sequence*> ranked;
  for (Sequence& sequence : sequences_) {
    if (sequence.slot >= 0 || sequence.is_finished() || sequence.is_paused()) continue;
    ranked.emplace(ahead[sequence.request.scope]++, &sequence);
  }
  std::vector<Sequence*> waiting;
  for (const auto& entry : ranked) waiting.push_back(entry.second);
  return waiting;
}

// Says whether anything was restored, after which the next step may have work.
bool Stepper::admit_waiting() {
  bool has_restored = false;
  const auto restore = [&](Sequence& sequence) {
    if (!sequence.is_restoring || sequence.is_finished()) return;
    has_restored = true;
    cache_.restore(sequence);
  };
  for (Sequence& sequence : sequences_) {
    guarded(sequence, [&] {
      if (sequence.slot >= 0 && sequence.is_paused()) cache_.release(sequence, true);
      restore(sequence);
    });
  }
  bool is_full = false;
  for (Sequence* next : waiting_in_fair_order()) {
    if (is_full) break;
    Sequence& sequence = *next;
    guarded(sequence, [&] {
      const auto admission = cache_.admit(sequence);
      is_full = admission == PrefixCache::Admission::kNoRoom;
      if (admission != PrefixCache::Admission::kPlaced) return;
      sequence.note_admitted();
      restore(sequence);
      append_forced_tokens(sequence);
    });
  }
  return has_restored;
}

// Forced tokens need no logits, unless their logprobs are wanted: then they are verified like a draft.
void Stepper::append_forced_tokens(Sequence& sequence) {
  if (levers_.forced_tokens && sequence.request.top_logprobs < 0 && sequence.room() > 0) {
    sequence.append_forced_tokens();
  }
}

// Where logits depend on the batch, a seeded request that runs alone repeats only if no timing shapes its
// batches.
bool Stepper::keeps_fixed_batches() const {
  return !model_.is_exact && sequences_.size() == 1 && sequences_.front().request.sampling.is_seeded;
}

Demand Stepper::demand_of(Share& share) {
  Sequence& sequence = *share.sequence;
  Demand demand{cache_.tokens_until_checkpoint(sequence), sequence.was_prefilled, {}};
  sequence.draft.clear();
  if (!cache_.allows_drafts() || demand.pending < sequence.pending() || sequence.room() == 0 ||
      sequence.has_slow_grammar())
    return demand;
  if (levers_.forced_tokens && sequence.request.top_logprobs >= 0) sequence.draft = sequence.forced_tokens();
  const bool is_forced = !sequence.draft.empty();
  if (!is_forced && levers_.drafts && !keeps_fixed_batches()) {
    share.guess = drafter_.guess(sequence);
    sequence.draft = share.guess.tokens;
  }
  sequence.trim_draft();
  const size_t length = sequence.draft.size();
  demand.draft = is_forced ? std::vector<double>(length, 1) : drafter_.chances(share.guess, length);
  share.guess.tokens.resize(std::min(length, share.guess.tokens.size()));
  return demand;
}

std::vector<Stepper::Share> Stepper::plan() {
  std::vector<Share> shares;
  std::vector<Demand> demands;
  for (Sequence& sequence : sequences_) {
    if (sequence.slot < 0 || sequence.is_finished() || sequence.is_restoring) continue;
    guarded(sequence, [&] {
      sequence.prepare_slow_mask();
      if (sequence.awaits_mask()) return;
      Share share{&sequence, {}, {}};
      demands.push_back(demand_of(share));
      shares.push_back(std::move(share));
    });
  }
  while (!shares.empty()) {
    const bool is_short = model_.free_cores.wants_short_batch(Clock::now()) ||
                          std::any_of(demands.begin(), demands.end(), [](auto& d) { return d.is_streaming; });
    const std::vector<Grant> grants =
        plan_step(demands, {Model::kBatchTokens, Model::kLogitRows,
                            keeps_fixed_batches() ? Model::kBatchTokens : cost_.prefill_budget(is_short),
                            cost_.extra_token_share()});
    size_t cells = 0;
    for (size_t i = 0; i < shares.size(); i++) {
      shares[i].grant = grants[i];
      cells += grants[i].known + grants[i].drafted;
    }
    if (cache_.make_room(cells)) break;
    // The youngest gives up its slot and resumes later. The oldest always fits by itself.
    cache_.release(*shares.back().sequence, true);
    shares.pop_back();
    demands.pop_back();
  }
  shares.erase(
      std::remove_if(shares.begin(), shares.end(), [](const Share& s) { return s.grant.known == 0; }),
      shares.end());
  return shares;
}

void Stepper::decode(std::vector<Share>& shares) {
  batch_.clear();
  for (Share& share : shares) {
    const Sequence& sequence = *share.sequence;
    const size_t known = sequence.tokens.size();
    for (size_t i = 0; i < share.grant.known + share.grant.drafted; i++) {
      const size_t position = sequence.evaluated + i;
      const Token token = position < known ? sequence.tokens[position] : sequence.draft[position - known];
      const int row = batch_.add(token, position, sequence.slot, position + 1 >= known);
      if (position + 1 == known) share.first_row = row;
    }
  }
  cost_.observe(batch_.size(), batch_.run(model_));
}

void Stepper::advance(const Share& share) {
  Sequence& sequence = *share.sequence;
  sequence.evaluated += share.grant.known;
  if (share.first_row >= 0) {
    sequence.note_prefilled();
    if (sequence.room() == 0) sequence.finish(Finish::kLength);
    // Every position is sampled from the model; a draft only decides how many are ready.
    Tokens sampled;
    size_t accepted = 0;
    while (!sequence.is_finished()) {
      sampled.push_back(sequence.sample(llama_get_logits_ith(model_.context(), share.first_row + accepted)));
      if (accepted == share.grant.drafted || sampled.back() != sequence.draft[accepted]) break;
      accepted++;
    }
    sequence.evaluated += accepted;
    Tally& tally = sequence.update.tally;
    if (share.guess.tokens.empty()) {
      tally.forced += accepted;
    } else {
      tally.drafted += share.grant.drafted;
      tally.accepted += accepted;
      drafter_.learn(share.guess, sampled);
    }
    append_forced_tokens(sequence);
  }
  cache_.note_step(sequence, share.grant.known + share.grant.drafted);
}

std::vector<Update> Stepper::take_updates() {
  std::vector<Update> updates;
  ended_.remove_if([](const Sequence& sequence) { return !sequence.awaits_mask(); });
  for (auto next = sequences_.begin(); next != sequences_.end();) {
    const auto at = next++;
    Sequence& sequence = *at;
    Update& update = sequence.update;
    const bool is_finished = sequence.is_finished();
    guarded(sequence, [&] {
      if (is_finished && sequence.slot >= 0) cache_.release(sequence, update.finish != Finish::kError);
      if (is_finished && levers_.drafts) drafter_.remember_reply(sequence);
    });
    if (is_finished || !update.tokens.empty()) {
      Update next;
      next.id = update.id;
      next.tally = update.tally;
      updates.push_back(std::exchange(update, std::move(next)));
    }
    if (is_finished && sequence.awaits_mask()) {
      ended_.splice(ended_.end(), sequences_, at);
    } else if (is_finished) {
      sequences_.erase(at);
    }
  }
  return updates;
}

Load Stepper::load() const {
  const size_t running =
      std::count_if(sequences_.begin(), sequences_.end(), [](auto& s) { return s.slot >= 0; });
  return {running, sequences_.size() - running, cache_.used_cells(), cache_.ram_bytes()};
}

}  // namespace llamaloop
