"""Pairs each sentence with its paraphrase in a shuffled list, by matching their embeddings.

Nearest neighbours can send two sentences to the same paraphrase; a matching cannot.

    pip install ".[examples]"
    python examples/align_paraphrases.py
"""

import torch
from transformers import AutoModel, AutoTokenizer

from unmat.assignment import solve_implicit

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PARAPHRASES = [
    ("The train was late.", "Our rail service ran behind schedule."),
    ("I missed the train.", "It had left the platform before I got there."),
    ("The train was packed.", "There was no free seat on the train."),
    ("The soup needs salt.", "This broth tastes bland."),
    ("The soup is too hot.", "I burnt my tongue on the soup."),
    ("My laptop will not start.", "The computer refuses to boot."),
    ("My laptop is slow.", "Every program takes ages to open."),
    ("I forgot my password.", "I cannot remember how to log in."),
    ("It is raining hard.", "There is a downpour outside."),
    ("The rain has stopped.", "You can put the umbrella away."),
    ("The rent went up.", "Our landlord now charges more."),
    ("Tickets are sold out.", "No seats are left for the show."),
]

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL).to(device)


@torch.no_grad()
def embed(sentences: list[str]) -> torch.Tensor:
    tokens = tokenizer(sentences, padding=True, return_tensors="pt").to(device)
    summed = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
    return torch.nn.functional.normalize(summed)


order = torch.randperm(len(PARAPHRASES), generator=torch.Generator().manual_seed(0))
left, right = [pair[0] for pair in PARAPHRASES], [PARAPHRASES[index][1] for index in order]
q, k = embed(left), embed(right)

matched = solve_implicit(q, k, metric="cosine").columns.cpu()
nearest = (q @ k.T).argmax(1).cpu()

for sentence, column in zip(left, matched, strict=True):
    print(f"{sentence:28}{right[column]}")
truth = order.argsort()
print(f"\nRight, of {len(left)}:")
print(f"  optimal matching   {(matched == truth).sum()}")
print(f"  nearest neighbour  {(nearest == truth).sum()}")
