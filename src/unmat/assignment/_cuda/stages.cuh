// The order of the candidate-list solver's stages, from empty lists to the reported optimum.
#include "assignment/_cuda/auction.cuh"
#include "assignment/_cuda/forest.cuh"

struct ListArgs {
  Args args;
  char* workspace;
  i64 workspace_stride;
  i64 team_blocks;
  u64* mailboxes;
};

DEVICE void reset(Market& market, double tolerance) {
  const bool auctioned = market.now.auctioned;
  market.now = Progress{};
  market.now.auctioned = auctioned;
  market.now.allowance = tolerance;
  market.now.unmatched = market.n;
  for (int j : market.team.share(market.m)) state().price[j] = 0, state().claim[j] = 0, state().owner[j] = -1;
  for (int i : market.team.share(market.n)) state().column[i] = -1, state().queued_in[i] = 0;
  if (market.team.rank() == 0) *state().queue_end = 0;
  market.team.sync();
  market.request_lists(0, [](int) { return true; });
  market.now.stage = INSPECT;
}

// The first lists have seen every cost.
DEVICE void inspect(Market& market) {
  int invalid = 0, forbidden = 0;
  for (int i : market.team.share(market.n)) {
    invalid += state().bound[i] == -INF;
    forbidden += market.listed_cost(i, 0) == INF;
  }
  const Team::Counts rows = market.team.count_both(invalid, forbidden);
  market.now.status = rows.first ? INVALID : rows.second ? INFEASIBLE : OPTIMAL;
  market.now.stage = market.now.status == OPTIMAL ? OPEN_PHASE : DONE;
}

// Reports the matching, unless the auction left prices so large that rounding could hide a better
// one. The solver then starts again without it.
DEVICE void conclude(Market& market, const Problem& problem, bool integer_costs) {
  Team& team = market.team;
  double gap = 0, magnitude = 0, prices = 0, dearest = 0;
  for (int i : team.share(market.n)) {
    state().level[i] = lesser(market.best_possible(i), market.outlay(i));
    gap += market.outlay(i) - state().level[i];
    magnitude += fabs(state().paid[i]);
    prices += state().price[state().column[i]];
    dearest = greater(dearest, state().price[state().column[i]]);
  }
  gap = team.sum(gap);
  const double negligible = integer_costs ? 0 : team.sum(magnitude) * 0x1p-32;
  const double rounding = integer_costs ? (team.greatest(dearest) < 0x1p52 ? 0 : INF) : team.sum(prices) * 0x1p-50;
  if (market.now.warm && gap + rounding > negligible + problem.args.tolerance * market.n) {
    market.now.stage = RESET;
    return;
  }
  double total = 0;
  for (int i : team.share(market.n))
    total += problem.report_row(i, state().column[i], state().paid[i], state().level[i] - market.now.floor);
  for (int j : team.share(market.m)) problem.report_price(j, state().price[j] - market.now.floor);
  total = team.sum(total);
  const bool exact = problem.args.tolerance == 0 || gap <= negligible;
  if (team.rank() == 0) problem.report_summary(exact ? OPTIMAL : WITHIN_TOLERANCE, total, gap);
  market.now.stage = DONE;
}

// Runs until the problem is solved, or the queued rows need new lists. Returns true for the latter.
DEVICE bool advance(Market& market, const Problem& problem) {
  Progress& now = market.now;
  const double limit = problem.args.limit;
  const bool integer_costs = IS_INTEGER && limit == floor(limit);
  while (true) {
    switch (now.stage) {
      case RESET:
        problem.clear_result(market.team);
        reset(market, problem.args.tolerance);
        return true;
      case INSPECT:
        inspect(market);
        break;
      case OPEN_PHASE:
        now.draining = market.count_unmatched() == 0;
        if (now.draining && market.count_overpriced() == 0) conclude(market, problem, integer_costs);
        else if (!try_auction(market, integer_costs)) open_phase(market);
        break;
      case RELAX:
        if (relax(market)) return true;
        break;
      case OPEN_LEVEL:
        open_level(market);
        break;
      case BID:
        if (bid(market, integer_costs)) return true;
        break;
      case TIGHTEN:
        market.release_overpaying(now.allowance);
        now.stage = OPEN_PHASE;
        break;
      default:
        if (now.status != OPTIMAL && market.team.rank() == 0) problem.report_summary(Status(now.status));
        return false;
    }
  }
}
