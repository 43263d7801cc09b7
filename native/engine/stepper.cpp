#include "engine/stepper.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <stdexcept>
#include <thread>
#include <utility>

namespace llamaloop {
namespace {

// Changing adapters takes about as long as a small step.
constexpr double kAdapterTurnMs = 200;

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

// Someone watches a stream. A prompt without a reply is work done ahead, which the next request cuts off.
bool wants_short_steps(const Sequence& sequence) {
  return sequence.slot >= 0 && (sequence.was_prefilled || sequence.request.max_tokens == 0);
}

// llama.cpp aborts the process on ids outside the vocabulary.
const char* fault_in(const Request& request, const Vocabulary& vocabulary, const Model& model) {
  const auto is_known = [&](Token token) { return vocabulary.contains(token); };
  const auto& bias = request.sampling.logit_bias;
  if (request.prompt.empty()) return "the prompt is empty";
  if (request.prompt.size() >= size_t(model.context_tokens)) return "the prompt does not fit the context";
  if (request.adapters.size() > model.adapter_count()) return "there is no such adapter";
  const auto is_readable = [&](Token token) {
    return is_known(token) || (is_image_cell(token) && !request.images.empty());
  };
  const auto are_known = [&](const Tokens& all) { return std::all_of(all.begin(), all.end(), is_known); };
  if (!std::all_of(request.prompt.begin(), request.prompt.end(), is_readable) ||
      !is_known(request.prompt.back()) || !are_known(request.draft_hints) ||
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

Stepper::Stepper(const Model& model, const Vocabulary& vocabulary, const Levers& levers, Projector* projector)
    : model_(model),
      vocabulary_(vocabulary),
      levers_(levers),
      projector_(projector),
      cache_(model, levers.reuse, levers.ram_bytes, levers.disk),
      cost_(levers.times_drafts),
      drafting_(model, vocabulary, cost_) {}

void Stepper::submit(Request request) {
  const char* fault = fault_in(request, vocabulary_, model_);
  if (fault) request.replayed = 0, request.chunks = {};
  Sequence& sequence =
      sequences_.emplace_back(std::move(request), vocabulary_, model_.context_tokens, projector_);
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
  choose_adapters();
  const bool has_read = evaluate_images();
  std::vector<Share> shares = plan();
  if (shares.empty()) {
    // Those that run are waiting for a mask or an image from another thread.
    const bool has_work = std::any_of(sequences_.begin(), sequences_.end(),
                                      [&](const Sequence& sequence) { return can_run(sequence); });
    if (has_work && !has_read) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    return has_work || has_restored || has_read;
  }
  const auto start = Clock::now();
  double drafting_ms;
  try {
    add_drafts(shares);
    drafting_ms = cost_.is_timed ? milliseconds_since(start) : 0;
    decode(shares);
  } catch (const std::exception& error) {
    for (const Share& share : shares) share.sequence->finish(Finish::kError, error.what());
    return true;
  }
  size_t decisions = 0, kept_tokens = 0;
  for (const Share& share : shares) {
    const size_t before = share.sequence->evaluated;
    guarded(*share.sequence, [&] { decisions += advance(share); });
    kept_tokens += share.sequence->evaluated - before;
  }
  const double bulk_ms = (double(kept_tokens) - double(decisions)) * cost_.bulk();
  if (decisions > 0) cost_.note_decisions(decisions, drafting_ms + cost_.of(batch_.size()) - bulk_ms);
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
Draft::Forced Stepper::forced_tokens_of(const Sequence& sequence) const {
  if (!levers_.forced_tokens) return Draft::Forced::kGuessed;
  return sequence.request.top_logprobs < 0 ? Draft::Forced::kSkipped : Draft::Forced::kScored;
}

void Stepper::append_forced_tokens(Sequence& sequence) {
  if (forced_tokens_of(sequence) == Draft::Forced::kSkipped && sequence.room() > 0)
    sequence.append_forced_tokens();
}

// Where logits depend on the batch, a seeded request that runs alone repeats only if no timing shapes its
// batches.
bool Stepper::keeps_fixed_batches() const {
  return !model_.is_exact && sequences_.size() == 1 && sequences_.front().request.sampling.is_seeded;
}

bool Stepper::can_run(const Sequence& sequence) const {
  return sequence.slot >= 0 && !sequence.is_finished() && !sequence.is_restoring;
}

// Sets of adapters take turns, in the order of their scales.
void Stepper::choose_adapters() {
  if (model_.adapter_count() == 0) return;
  std::set<AdapterScales> wanted;
  for (const Sequence& sequence : sequences_) {
    if (can_run(sequence) && !sequence.is_in_use()) wanted.insert(sequence.request.adapters);
  }
  if (wanted.empty() || (wanted.count(adapters_) && milliseconds_since(adapters_since_) < kAdapterTurnMs))
    return;
  const auto next = wanted.upper_bound(adapters_);
  adapters_ = next == wanted.end() ? *wanted.begin() : *next;
  adapters_since_ = Clock::now();
  model_.use_adapters(adapters_);
}

size_t Stepper::prefill_budget() const {
  if (keeps_fixed_batches()) return Model::kBatchTokens;
  return cost_.prefill_budget(model_.free_cores.wants_short_batch(Clock::now()) ||
                              std::any_of(sequences_.begin(), sequences_.end(), wants_short_steps));
}

// One batch of image cells, for the oldest sequence that has some ready. Says whether there was one.
bool Stepper::evaluate_images() {
  bool has_read = false;
  for (Sequence& sequence : sequences_) {
    if (has_read) break;
    if (!can_run(sequence) || sequence.request.adapters != adapters_ || !sequence.is_at_image()) continue;
    guarded(sequence, [&] {
      const size_t cells = sequence.images.ready_cells(sequence.evaluated, prefill_budget());
      if (cells == 0) return;
      has_read = true;
      if (!cache_.make_room(cells)) return cache_.release(sequence, true);
      sequence.images.evaluate(model_, sequence.tokens, sequence.evaluated, cells, sequence.slot);
      sequence.evaluated += cells;
      cache_.note_step(sequence, cells);
    });
  }
  return has_read;
}

std::vector<Stepper::Share> Stepper::plan() {
  std::vector<Sequence*> running;
  std::vector<Demand> demands;
  for (Sequence& sequence : sequences_) {
    if (!can_run(sequence) || sequence.request.adapters != adapters_ || sequence.is_at_image()) continue;
    guarded(sequence, [&] {
      sequence.prepare_slow_mask();
      if (sequence.awaits_mask()) return;
      demands.push_back({cache_.tokens_for_one_batch(sequence), sequence.was_prefilled});
      running.push_back(&sequence);
    });
  }
  std::vector<Share> shares;
  for (; !running.empty(); running.pop_back(), demands.pop_back()) {
    const std::vector<size_t> grants = plan_step(demands, Model::kBatchTokens, prefill_budget());
    if (cache_.make_room(std::accumulate(grants.begin(), grants.end(), size_t{0}))) {
      for (size_t i = 0; i < running.size(); i++) {
        if (grants[i] > 0) shares.push_back({running[i], grants[i], grants[i] == running[i]->pending()});
      }
      break;
    }
    // The youngest gives up its slot and resumes later. The oldest always fits by itself.
    cache_.release(*running.back(), true);
  }
  return shares;
}

void Stepper::add_drafts(std::vector<Share>& shares) {
  Room room{0, Model::kBatchTokens, Model::kLogitRows};
  for (const Share& share : shares) room.used += share.known;
  const bool guesses =
      levers_.drafts && !keeps_fixed_batches() && !(room.used == 1 && cost_.wants_single_token());
  std::vector<Share*> bidders;
  std::vector<Draft*> drafts;
  std::vector<Bid> bids;
  for (Share& share : shares) {
    if (!share.samples) continue;
    Sequence& sequence = *share.sequence;
    const Pool::Undo undo = cache_.undo_limits(sequence, shares.size() == 1);
    const Draft::Forced forced = forced_tokens_of(sequence);
    if ((guesses || forced == Draft::Forced::kScored) && sequence.room() > 0 && !sequence.has_slow_grammar())
      guarded(sequence, [&] { share.draft.emplace(sequence, forced, undo.most); });
    bidders.push_back(&share);
    drafts.push_back(share.draft ? &*share.draft : nullptr);
    bids.push_back({share.known, share.draft ? share.draft->runs() : std::vector<Run>{}, undo.by_rollback});
  }
  if (guesses) drafting_.extend(drafts, bids, room);

  const Purchase purchase = buy_drafts(bids, room, cost_);
  for (size_t i = 0; i < bids.size(); i++) {
    size_t drafted = 0;
    for (size_t run = 0; run < purchase.runs[i]; run++) drafted += bids[i].runs[run].tokens;
    // A guess is not worth another sequence's slot.
    if (drafted == 0 || !cache_.make_room(room.used + drafted)) continue;
    room.used += drafted;
    bidders[i]->runs = purchase.runs[i];
    bidders[i]->drafted = drafted;
  }
}

void Stepper::decode(std::vector<Share>& shares) {
  batch_.clear();
  for (Share& share : shares) {
    const Sequence& sequence = *share.sequence;
    size_t index = sequence.evaluated, position = position_at(sequence.tokens, index);
    const auto add = [&](const auto& text, size_t count, bool wants_output) {
      for (; count > 0; index++)
        batch_.add(text[index], position++, sequence.slot, --count == 0 && wants_output);
    };
    share.first_row = batch_.size();
    add(sequence.tokens, share.known, share.samples);
    for (size_t run = 0; run < share.runs; run++) add(*share.draft, share.draft->runs()[run].tokens, true);
    cache_.expect_draft(sequence, share.drafted);
  }
  cost_.observe(batch_.size(), batch_.run(model_));
}

// Gives the number of tokens that were sampled.
size_t Stepper::advance(const Share& share) {
  Sequence& sequence = *share.sequence;
  const size_t position = sequence.evaluated;
  sequence.evaluated += share.known;
  const size_t sampled = share.samples ? verify(share) : 0;
  if (levers_.drafts) drafting_.note_step(sequence, position, share.first_row);
  cache_.note_step(sequence, share.known + share.drafted);
  return sampled;
}

// Every choice is sampled from the model; a draft only decides how many are ready.
size_t Stepper::verify(const Share& share) {
  Sequence& sequence = *share.sequence;
  sequence.note_prefilled();
  if (sequence.room() == 0) sequence.finish(Finish::kLength);
  Tokens sampled;
  size_t accepted = 0, accepted_tokens = 0;
  while (!sequence.is_finished()) {
    const int row = share.first_row + static_cast<int>(share.known + accepted_tokens) - 1;
    sampled.push_back(sequence.sample(llama_get_logits_ith(model_.context(), row)));
    append_forced_tokens(sequence);
    if (accepted == share.runs) break;
    const auto run = share.draft->tokens().begin() + accepted_tokens;
    const size_t length = share.draft->runs()[accepted].tokens;
    if (!std::equal(run, run + length, sequence.tokens.begin() + sequence.evaluated, sequence.tokens.end()))
      break;
    sequence.evaluated += length;
    accepted_tokens += length;
    accepted++;
  }
  Tally& tally = sequence.update.tally;
  tally.passes++;
  if (share.draft) {
    share.draft->learn(sampled);
    tally.drafted += share.draft->guesses(share.runs);
    tally.accepted += share.draft->guesses(accepted);
    tally.forced += accepted - share.draft->guesses(accepted);
  }
  return sampled.size();
}

std::vector<Update> Stepper::take_updates() {
  std::vector<Update> updates;
  ended_.remove_if([](const Sequence& sequence) { return !sequence.is_in_use(); });
  for (auto next = sequences_.begin(); next != sequences_.end();) {
    const auto at = next++;
    Sequence& sequence = *at;
    Update& update = sequence.update;
    const bool is_finished = sequence.is_finished();
    guarded(sequence, [&] {
      if (is_finished && levers_.drafts) drafting_.note_end(sequence);
      if (is_finished && sequence.slot >= 0) cache_.release(sequence, update.finish != Finish::kError);
    });
    if (is_finished || !update.tokens.empty()) {
      Update next;
      next.id = update.id;
      next.tally = update.tally;
      updates.push_back(std::exchange(update, std::move(next)));
    }
    if (is_finished && sequence.is_in_use()) {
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
