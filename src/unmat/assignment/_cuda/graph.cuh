// A square problem on a sparse graph, as `Edges` and `Matching` hold it. One team takes it.
#include "_core/_cuda/arena.cuh"
#include "_core/_cuda/groups.cuh"

struct Graph {
  const i64* starts;
  const int* rows;
  const int* targets;  // each edge's column
  const double* costs;
  int* columns;
  int* owners;
  double* paid;
  double* prices;
  i64 size;
  i64 edge_count;
  char* workspace;
  i64 team_blocks;
  u64* mailboxes;
};

DEVICE double offer_of(const Graph& graph, int edge) { return graph.costs[edge] + graph.prices[graph.targets[edge]]; }

DEVICE double outlay_of(const Graph& graph, int i) { return graph.paid[i] + graph.prices[graph.columns[i]]; }

// Gives row i the edge's column, and returns the row that had it.
DEVICE int take_edge(const Graph& graph, int i, int edge) {
  const int j = graph.targets[edge], displaced = graph.owners[j];
  graph.owners[j] = i;
  graph.columns[i] = j;
  graph.paid[i] = graph.costs[edge];
  return displaced;
}
