package main

import (
	"bytes"
	"context"
	"encoding/hex"
	"math"
	"sync"
	"time"
	"unicode/utf8"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	pb "peermarket.example/seller/gen/peer/v1"
)

const (
	maxMoney     = 100_000_000_000_000
	offersPerDay = 200
	maxProof     = 3
)

var (
	errListing   = &refusal{pb.Reason_REASON_UNKNOWN_LISTING, codes.NotFound, "no listing has that name"}
	errMismatch  = &refusal{pb.Reason_REASON_MISMATCH, codes.InvalidArgument, "the listing holds columns"}
	errCurrency  = &refusal{pb.Reason_REASON_MISMATCH, codes.InvalidArgument, "the listing names no currency"}
	errChanged   = &refusal{pb.Reason_REASON_LISTING_CHANGED, codes.FailedPrecondition, "the listing has no terms, has one edition, and is not live"}
	errCredit    = &refusal{pb.Reason_REASON_CREDIT_LIMIT, codes.PermissionDenied, "you have an overdue or disputed debt here"}
	errOffers    = &refusal{pb.Reason_REASON_TOO_MANY_OFFERS, codes.ResourceExhausted, "you have had today's answers"}
	errStanding  = &refusal{pb.Reason_REASON_NO_STANDING_OFFER, codes.FailedPrecondition, "no accepted offer stands for this contract"}
	errFirm      = &refusal{pb.Reason_REASON_NOT_ALLOWED, codes.PermissionDenied, "beyond a sample, it sells only under a firm contract"}
	errDeal      = &refusal{pb.Reason_REASON_UNKNOWN_DEAL, codes.NotFound, "you have no deal with that id"}
	errState     = &refusal{pb.Reason_REASON_WRONG_STATE, codes.FailedPrecondition, "the deal's state does not allow this"}
	errUnderpaid = &refusal{pb.Reason_REASON_UNDERPAID, codes.InvalidArgument, "the amount is below the price, or the reckoning"}
)

var endings = map[pb.Outcome]struct{ from, to state }{
	pb.Outcome_OUTCOME_SETTLED:  {delivered, settled},
	pb.Outcome_OUTCOME_DISPUTED: {delivered, disputed},
	pb.Outcome_OUTCOME_LAPSED:   {agreed, lapsed},
}

type market struct {
	pb.UnimplementedSellerServiceServer
	*gate
	card        *card
	cost        float64
	draw        draw
	listing     *pb.Listing
	preview     *pb.ColumnMeasurement
	ledgerMutex sync.Mutex
}

func (m *market) Describe(ctx context.Context, request *pb.Signed) (*pb.Signed, error) {
	return m.unary(ctx, request, &pb.CatalogRequest{}, func(c *call) (*pb.Signed, error) {
		return c.reply(&pb.Catalog{Listings: []*pb.Listing{m.listing}}), nil
	})
}

func (m *market) Measure(ctx context.Context, request *pb.Signed) (*pb.Signed, error) {
	query := &pb.Query{}
	return m.unary(ctx, request, query, func(c *call) (*pb.Signed, error) {
		if query.Listing != m.listing.Name {
			return nil, errListing
		}
		if query.GetColumns() == nil {
			return nil, errMismatch
		}
		return c.reply(&pb.MeasurementResponse{Kind: &pb.MeasurementResponse_Columns{Columns: m.preview}}), nil
	})
}

func (m *market) Count(ctx context.Context, request *pb.Signed) (*pb.Signed, error) {
	wanted := &pb.CountRequest{}
	return m.unary(ctx, request, wanted, func(c *call) (*pb.Signed, error) {
		switch {
		case wanted.Listing != m.listing.Name:
			return nil, errListing
		case wanted.Edition != 0:
			return nil, errChanged
		case !isSound(wanted.Scope, m.listing.Rows):
			return nil, errMalformed
		}
		result := &pb.RecordCount{}
		err := m.transact(c.caller, func(a *account) error {
			result.Rows = count(m.draw.Times, a.paid(), wanted.Scope)
			return nil
		})
		return c.reply(result), err
	})
}

func (m *market) Offer(ctx context.Context, request *pb.Signed) (*pb.Signed, error) {
	offer := &pb.PriceOffer{}
	return m.unary(ctx, request, offer, func(c *call) (*pb.Signed, error) {
		if err := m.checkOffer(offer); err != nil {
			return nil, err
		}
		id, result := hex.EncodeToString(c.header.RequestId), &pb.OfferAnswer{}
		err := m.transact(c.caller, func(a *account) error {
			switch earlier := a.Answers[id]; {
			case earlier != nil && !bytes.Equal(earlier.Offer, request.Body):
				return errReused
			case earlier != nil:
			case a.hasBadDebt():
				return errCredit
			case len(a.Answers) >= offersPerDay:
				return errOffers
			default:
				added := m.rise(a, offer)
				a.Answers[id] = &answer{At: time.Now(), Offer: request.Body, Accepted: m.accepts(offer, added), Rise: added}
			}
			result.Accepted = a.Answers[id].Accepted
			return nil
		})
		return c.reply(result), err
	})
}

func (m *market) checkOffer(offer *pb.PriceOffer) error {
	expected := offer.GetExpectedSellers()
	switch {
	case offer.GetListing() != m.listing.Name:
		return errListing
	case offer.Currency != "":
		return errCurrency
	case len(offer.TermsDigest) > 0, offer.Edition != 0, offer.DueDays != 0, offer.Live != nil:
		return errChanged
	case rungOf(offer.Epsilon) < 0,
		offer.Price < 0, offer.Price > maxMoney,
		offer.Rows < 1, !isSound(scopeOf(offer), m.listing.Rows),
		offer.Rows != uint64(len(placesIn(m.draw.Times, scopeOf(offer)))),
		offer.MaxSellers < 1,
		!(0 <= offer.BonusRate && offer.BonusRate <= 1), // negated, so that NaN fails
		!(0 <= expected && expected <= float64(offer.MaxSellers)):
		return errMalformed
	}
	return nil
}

func (m *market) rise(a *account, offer *pb.PriceOffer) float64 {
	return rise(count(m.draw.Times, a.paid(), scopeOf(offer)), rungOf(offer.Epsilon))
}

func (m *market) accepts(offer *pb.PriceOffer, rise float64) bool {
	return rungOf(offer.Epsilon) < len(m.draw.Codes) && float64(offer.Price)/100 >= m.cost*rise/1000
}

func (m *market) Commit(ctx context.Context, request *pb.Signed) (*pb.Signed, error) {
	wanted := &pb.CommitmentRequest{}
	return m.unary(ctx, request, wanted, func(c *call) (*pb.Signed, error) {
		var offer *pb.PriceOffer
		err := m.transact(c.caller, func(a *account) error {
			if offer, _ = a.standing(wanted.OfferId); offer.GetScope() == nil {
				return errStanding
			}
			return nil
		})
		if err != nil {
			return nil, err
		}
		return c.reply(m.commit(c.caller, offer)), nil
	})
}

func (m *market) Agree(ctx context.Context, request *pb.Signed) (*pb.Signed, error) {
	contract := &pb.Contract{}
	return m.unary(ctx, request, contract, func(c *call) (*pb.Signed, error) {
		id := hex.EncodeToString(c.header.BodyDigest)
		acceptance := c.reply(&pb.Acceptance{Deal: id})
		return acceptance, m.transact(c.caller, func(a *account) error {
			switch known := a.Deals[id]; {
			case known != nil && known.State == lapsed:
				return errState
			case known != nil:
				return nil
			case len(contract.Nonce) > 32, len(contract.Pledge) > 32, contract.Floor != 0:
				return errMalformed
			case a.hasBadDebt():
				return errCredit
			}
			if err := m.checkTerms(c.caller, a, contract); err != nil {
				return err
			}
			evidence := marshal(&pb.Receipt{Contract: request, Acceptance: acceptance})
			a.Deals[id] = &deal{State: agreed, MovedAt: time.Now(), Evidence: evidence}
			return nil
		})
	})
}

// checkTerms allows an accepted offer, or a part of one at its rate.
func (m *market) checkTerms(learner string, a *account, contract *pb.Contract) error {
	part := contract.Offer
	if err := m.checkOffer(part); err != nil {
		return err
	}
	whole, given := a.standing(contract.OfferId)
	if whole == nil || a.isUsedUp(contract.OfferId, whole) || !isPart(part, whole) {
		return errStanding
	}
	isCheap := float64(part.Price+1)*given.Rise*(1+1e-12) < float64(whole.Price)*m.rise(a, part)
	if isCheap && !proto.Equal(part, whole) {
		return errStanding
	}
	if err := m.checkCommitment(learner, contract, whole); err != nil {
		return err
	}
	if !contract.Firm && !isSample(m.draw.Times, a.paid(), a.disputable(), part) {
		return errFirm
	}
	return nil
}

func (m *market) Deliver(request *pb.Signed, stream pb.SellerService_DeliverServer) error {
	wanted := &pb.DeliveryRequest{}
	return m.handle(stream.Context(), request, wanted, func(c *call) error {
		var parts [][]int
		var chunkOf func([]int) *pb.Chunk
		err := m.transact(c.caller, func(a *account) error {
			d := a.Deals[wanted.Deal]
			if d == nil {
				return errDeal
			}
			switch parts, chunkOf = m.delivery(c.caller, d.contract()); {
			case d.State == lapsed:
				return errState
			case int(wanted.FirstChunk) >= len(parts):
				return errMalformed
			case d.State == agreed:
				d.move(delivered)
			}
			return nil
		})
		for index := int(wanted.FirstChunk); err == nil && index < len(parts); index++ {
			if _, err := m.caller(stream.Context()); err != nil {
				return err
			}
			chunk := chunkOf(parts[index])
			chunk.Deal, chunk.Index, chunk.Last = wanted.Deal, uint32(index), index == len(parts)-1
			err = stream.Send(c.reply(chunk))
		}
		return err
	})
}

func (m *market) Settle(ctx context.Context, request *pb.Signed) (*pb.Signed, error) {
	s := &pb.Settlement{}
	return m.unary(ctx, request, s, func(c *call) (*pb.Signed, error) {
		countersignature := c.reply(&pb.Countersignature{SettlementDigest: c.header.BodyDigest})
		ending, known := endings[s.Outcome]
		return countersignature, m.transact(c.caller, func(a *account) error {
			d := a.Deals[s.Deal]
			if d == nil {
				return errDeal
			}
			least, err := leastAmount(d.contract(), s.Reckoning)
			switch {
			case err != nil, !known, math.IsNaN(s.Shapley), math.IsInf(s.Shapley, 0), utf8.RuneCountInString(s.Complaint) > 2000,
				s.Amount < 0, s.Amount > maxMoney, s.Amount > 0 && ending.to != settled, s.Ticks > 0, len(s.Counted) > 0,
				len(s.Proof) > maxProof, len(s.Proof) > 0 && !(ending.to == disputed && d.contract().Firm):
				return errMalformed
			case (ending.to == settled || s.Reckoning != nil) && s.Amount < least:
				return errUnderpaid
			case bytes.Equal(d.SettlementDigest, c.header.BodyDigest):
				return nil
			case d.SettlementDigest != nil, d.State != ending.from && d.State != ending.to:
				return errState
			}
			d.move(ending.to)
			d.SettlementDigest = c.header.BodyDigest
			d.Evidence = append(d.Evidence, marshal(&pb.Receipt{Settlement: request, Countersignature: countersignature})...)
			return nil
		})
	})
}
