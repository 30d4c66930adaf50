// One level of an auction on a sparse graph. All unmatched rows bid at once, a warp to each.
//
// A bidder has a place in a list, and leaves that place to the row that it evicts. The highest bid for a
// column wins, and then the first row's, so the order of the list affects nothing.
#include "assignment/_cuda/graph.cuh"

constexpr int MAX_ROUNDS = 65535;  // a claim holds the round's number in 16 bits

struct AuctionArgs {
  Graph graph;
  double epsilon;
  double radius;
  i64 rounds;
};

struct Bid {
  double best, second;
  int edge;
};

DEVICE Bid best_two(const Graph& graph, int i) {
  Bid own{INF, INF, -1};
  const int stop = graph.starts[i + 1];
  for (int first = graph.starts[i] + lane(); first < stop; first += 64) {
    const double offers[] = {offer_of(graph, first), first + 32 < stop ? offer_of(graph, first + 32) : INF};
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      own.second = lesser(own.second, greater(own.best, offers[k]));
      if (offers[k] < own.best) own.best = offers[k], own.edge = first + 32 * k;
    }
  }
  Warp warp;
  const double best = warp.least(own.best);
  const int edge = warp.least_word(own.best == best ? own.edge : -1);
  return {best, warp.least(own.edge == edge ? own.second : own.best), edge};
}

struct Auction {
  const AuctionArgs& args;
  const Graph& graph;
  double* cap;  // per row: the dearest offer that it takes
  u64* claim;   // per column
  int* bidder;  // per place: a row, or -1
  int* spare;   // the list is packed into this one
  int* edge;
  double* rise;
  u32* packed;  // counts all the rows that were ever packed
  u32 packed_before = 0;
  int places;

  DEVICE Auction(const AuctionArgs& args) : args(args), graph(args.graph), places(graph.size) {
    Arena arena{nullptr, 0, graph.workspace};
    cap = arena.take<double>(places);
    claim = arena.take<u64>(places);
    bidder = arena.take<int>(places);
    spare = arena.take<int>(places);
    edge = arena.take<int>(places);
    rise = arena.take<double>(places);
    packed = arena.take<u32>(1);
  }

  static constexpr u64 ROW_BITS = (1 << 26) - 1;

  // Undoes the loose pairs, and counts the bidders.
  DEVICE int open(Team& team) {
    int bidding = 0;
    if (team.rank() == 0) *packed = 0;
    for (int i = team.warp(); i < places; i += team.warps()) {
      const double best = best_two(graph, i).best;
      if (lane() != 0) continue;
      const int j = graph.columns[i];
      const bool bids = j < 0 || outlay_of(graph, i) - best > args.epsilon;
      if (bids && j >= 0) graph.columns[i] = graph.owners[j] = -1;
      cap[i] = best + args.radius;
      claim[i] = 0;
      bidder[i] = bids ? i : -1;
      bidding += bids;
    }
    return team.count(bidding);
  }

  DEVICE void pack(Team& team, int bidding) {
    for (int place : team.share(places))
      if (bidder[place] >= 0) spare[atomicAdd(packed, 1u) - packed_before] = bidder[place];
    team.sync();
    int* const unpacked = bidder;
    bidder = spare, spare = unpacked;
    packed_before += places = bidding;
  }

  DEVICE void place_bids(Team& team, int round) {
    for (int place = team.warp(); place < places; place += team.warps()) {
      const int i = bidder[place];
      if (i < 0) continue;
      const double most = cap[i];
      const Bid bid = best_two(graph, i);
      if (lane() != 0) continue;
      if (bid.best > most) {
        bidder[place] = -1;
        continue;
      }
      const double amount = lesser(bid.second, most) - bid.best + args.epsilon;
      edge[place] = bid.edge;
      rise[place] = amount;
      const u64 key = u64(round) << 48 | u64(__double2hiint(amount) >> 9) << 26 | (ROW_BITS - i);
      atomicMax(&claim[graph.targets[bid.edge]], key);
    }
    team.sync();
  }

  // Counts the bidders that are left.
  DEVICE int settle_bids(Team& team) {
    int bidding = 0;
    for (int place : team.share(places)) {
      int i = bidder[place];
      if (i < 0) continue;
      const int j = graph.targets[edge[place]];
      if ((claim[j] & ROW_BITS) == ROW_BITS - i) {
        graph.prices[j] += rise[place];
        bidder[place] = i = take_edge(graph, i, edge[place]);
        if (i >= 0) graph.columns[i] = -1;
      }
      bidding += i >= 0;
    }
    return team.count(bidding);
  }
};

extern "C" __global__ void __launch_bounds__(1024, 1) bid_on_graph(const __grid_constant__ AuctionArgs args) {
  Team team(args.graph.team_blocks, args.graph.mailboxes);
  Auction auction(args);
  int bidding = auction.open(team);
  for (int round = 1; round <= min(int(args.rounds), MAX_ROUNDS) && bidding > 0; ++round) {
    // The last few bidders take most of the rounds, and one block's barrier is far quicker than a team's.
    const bool alone = team.blocks > 1 && bidding <= team.block.warps();
    if (alone || (2 * bidding < auction.places && auction.places > team.warps())) auction.pack(team, bidding);
    if (alone && team.member > 0) return;
    if (alone) team.blocks = 1;
    auction.place_bids(team, round);
    bidding = auction.settle_bids(team);
  }
}
