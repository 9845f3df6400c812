package main

import (
	"bytes"
	"math"

	"google.golang.org/protobuf/proto"

	pb "peermarket.example/seller/gen/peer/v1"
)

const roundingRoom = 2 // minor units

// leastAmount is the price, plus the bonus that the learner's own reckoning, if any, comes to.
func leastAmount(contract *pb.Contract, r *pb.Reckoning) (int64, error) {
	offer, pledge := contract.Offer, &pb.Pledge{}
	if r == nil {
		return offer.Price, nil
	}
	sound := bytes.Equal(digest(r.Pledge), contract.Pledge) && proto.Unmarshal(r.Pledge, pledge) == nil &&
		0 <= r.Share && r.Share <= 1 && 0 <= r.Weight && r.Weight <= 1 &&
		math.Inf(-1) < r.Gain && r.Gain <= 1 && 0 <= r.GainError && r.GainError < math.Inf(1)
	for _, amount := range []int64{pledge.Value, pledge.Budget, r.Prices - offer.Price, r.Samples, r.Elsewhere} {
		sound = sound && 0 <= amount && amount <= maxMoney
	}
	if !sound {
		return 0, errMalformed
	}
	if offer.ExpectedSellers != nil {
		return offer.Price, nil
	}
	surplus := float64(pledge.Value)*math.Max(r.Gain-r.GainError, 0)*r.Share - float64(r.Samples+r.Prices)
	room := math.Floor(float64(pledge.Budget)*math.Min(r.Share+1e-9, 1)) - float64(r.Prices+r.Elsewhere)
	pot := math.Max(0, math.Min(math.Floor(offer.BonusRate*surplus), room))
	return offer.Price + int64(math.Max(0, pot*r.Weight-roundingRoom)), nil
}
