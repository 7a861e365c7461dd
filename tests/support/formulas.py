"""Each method's loss, written out row by row for the oracle."""

import torch


def minibatch_loss(config, pass_number, scores, old, frozen, advantages):
    """Return the loss and the number of clipped tokens."""
    algorithm, clipped = config.algorithm, 0
    logprobs, entropies = zip(*scores, strict=True)
    ratios = [(now - before).exp() for now, before in zip(logprobs, old, strict=True)]
    widths = _acpo_widths(algorithm, logprobs, ratios) if algorithm.objective == "acpo" else None
    losses = []
    for n, ratio in enumerate(ratios):
        advantage = advantages[n] * torch.ones_like(ratio)
        if algorithm.objective == "ar_lopti":
            weight = algorithm.ar_alpha * old[n].exp() + algorithm.ar_tau
            advantage = advantage * weight * ((old[n].exp() < algorithm.lopti_threshold) == (pass_number == 0))
        if algorithm.objective == "gspo" and len(ratio):  # The paper's own form, with one ratio for the row.
            ratio = ratio.log().mean().exp().expand(len(ratio))
        low, high = (widths[n], widths[n]) if widths else (algorithm.clip_low, algorithm.clip_high)
        bounded = ratio.clamp(1 - low, 1 + high)
        is_clipped = advantage * bounded < advantage * ratio
        clipped += int(is_clipped.sum())
        loss = -torch.min(advantage * ratio, advantage * bounded)
        if algorithm.dual_clip:
            loss = torch.where(advantage < 0, torch.min(loss, -advantage * algorithm.dual_clip), loss)
        if algorithm.objective == "cispo":
            weight = ratio.detach().clamp(1 - algorithm.cispo_low, 1 + algorithm.cispo_high)
            loss = -advantage * logprobs[n] * weight * ~is_clipped
        if algorithm.objective == "sapo":
            tau = torch.where(advantage > 0, algorithm.sapo_tau_positive, algorithm.sapo_tau_negative)
            loss = -advantage * 4 / tau / (1 + (-tau * (ratio - 1)).exp())
        if algorithm.objective == "dppo":
            loss = -advantage * ratio * ~_dppo_masks(algorithm, logprobs[n].detach().exp(), old[n].exp(), advantage)
        if algorithm.objective == "sft":
            loss = -logprobs[n]
        if algorithm.objective.startswith("entropy") and len(loss):
            kept = max(1, int(len(loss) * algorithm.entropy_ratio))
            loss = loss[entropies[n].topk(kept, largest=algorithm.objective == "entropy_top").indices]
        losses.append(loss)

    def aggregate(rows):
        if algorithm.aggregation == "token-mean":
            return torch.cat(rows).sum() / max(sum(map(len, rows)), 1)
        horizon = algorithm.horizon or config.rollout.max_new_tokens
        divisor = {"seq-mean-token-mean": len, "seq-mean-token-sum": lambda _: 1}.get(
            algorithm.aggregation, lambda _: horizon
        )
        return sum(row.sum() / max(divisor(row), 1) for row in rows) / len(rows)

    divergences = [
        ((reference - now).exp() + now - reference - 1).clamp(max=10)
        for now, reference in zip(logprobs, frozen, strict=True)
    ]
    return aggregate(losses) - algorithm.entropy_coef * aggregate(entropies) + algorithm.kl_coef * aggregate(
        divergences
    ), clipped


def _dppo_masks(algorithm, new, old, advantage):
    new, old = new.double(), old.double()
    moved = (new - old).abs()
    if algorithm.dppo_divergence == "kl":
        moved = old * (old / new).log() + (1 - old) * ((1 - old) / (1 - new)).log()
    return (advantage * (new - old) > 0) & (moved > torch.where(new > old, algorithm.clip_high, algorithm.clip_low))


def _acpo_widths(algorithm, logprobs, ratios):
    size, widths = len(ratios) if algorithm.acpo_scope == "minibatch" else algorithm.acpo_scope, []
    for start in range(0, len(ratios), size):
        rows = ratios[start : start + size]
        ratio, probability = torch.cat(rows).detach(), torch.cat(logprobs[start : start + size]).detach().exp()
        width, bins = (
            torch.zeros_like(ratio),
            (probability * algorithm.acpo_bins).floor().clamp(max=algorithm.acpo_bins - 1),
        )
        for number in bins.unique():
            deviation = (ratio[bins == number].var(correction=0) + 1e-8).sqrt()
            width[bins == number] = algorithm.acpo_base + algorithm.acpo_alpha * deviation
        widths += width.clamp(algorithm.acpo_min, algorithm.acpo_max).split([*map(len, rows)])
    return widths
